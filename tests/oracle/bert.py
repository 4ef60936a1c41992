"""BERT as the installed GluonNLP exports it: with `batch_dot` until 0.9, interleaved since."""

import sys

import gluonnlp

from tests.oracle.cases import writing

_SMALL = {"num_layers": 2, "units": 16, "hidden_size": 32, "num_heads": 2}
_BASE = {"num_layers": 12, "units": 768, "hidden_size": 3072, "num_heads": 12}


def bert(case, sizes, words, length, batch):
    encoder = gluonnlp.model.BERTEncoder(max_length=2 * length, dropout=0.1, **sizes)
    widths = dict.fromkeys(["units", "embed_size"], sizes["units"])
    model = gluonnlp.model.BERTModel(
        encoder, words, 2, use_decoder=False, use_classifier=False, **widths
    )
    case.whole(0, words, batch, length, name="data0")
    case.whole(0, 2, batch, length, name="data1")
    case.whole(length // 2, length, batch, name="data2")
    case.export(model)


if __name__ == "__main__":
    with writing("bert_gluonnlp_" + "_".join(gluonnlp.__version__.split(".")[:2])) as case:
        if "--full" in sys.argv:
            bert(case, _BASE, 30522, 128, 1)
        else:
            bert(case, _SMALL, 50, 9, 2)
