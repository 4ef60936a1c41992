"""A network in the style of Module checkpoints. Run on its own, it is saved by MXNet 0.11."""

from mxnet import sym

from tests.oracle.cases import writing


def classic(case):
    x = sym.BatchNorm(case.image(20, batch=2), name="first")
    x = sym.Activation(sym.Convolution(x, kernel=(3, 3), num_filter=8), act_type="relu")
    x = sym.Pooling(sym.LRN(x, nsize=5), kernel=(3, 3), stride=(2, 2), pool_type="max")
    y = sym.BatchNorm(sym.Convolution(x, kernel=(3, 3), pad=(1, 1), num_filter=8), fix_gamma=False)
    x = sym.Concat(sym.LeakyReLU(y + x * 0.5), x)
    x = sym.Pooling(x, kernel=(1, 1), global_pool=True, pool_type="avg")
    scores = sym.FullyConnected(sym.Dropout(sym.Flatten(x)), num_hidden=10)
    return sym.SoftmaxOutput(scores, name="softmax")


if __name__ == "__main__":
    with writing("version_0_11") as case:
        case.save(classic(case))
