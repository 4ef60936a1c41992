"""The `metaschedule` tuner: TVM's evolutionary search and cost model, over its own schedules.

Only the search is TVM's. Its traces are built, checked, timed and stored like any other candidate.
"""

import logging
import time
from collections import defaultdict
from typing import Any

import numpy as np
from tvm.s_tir import meta_schedule

from tunery.documents import TuningOptions
from tunery_common.host_cpu import allowed_cores
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.kernels.scheduled.auto_schedule import AutoScheduleTemplate
from tunery_compiler.kernels.space import Knobs
from tunery_compiler.measuring.forked import CallFailed, Forked
from tunery_compiler.tuning.search import Search
from tunery_compiler.tuning.tuners.tuner import Tuner

# TVM's own sizes suit hours of tuning, and would spend minutes before the first trial.
_ROUND, _POPULATION, _GENERATIONS, _WARM_UP = 8, 48, 3, 16
_FRUITLESS_ROUNDS = 2  # With no new trace in so many, a workload's space is used up.
_LONGEST_ROUND_S = 120
_FAILED_S = 1e10  # How TVM marks a failure.

Measured = list[tuple[Knobs, float | None]]


class MetaScheduleTuner(Tuner):
    def __init__(self, options: TuningOptions) -> None:
        super().__init__(options)
        # TVM's search can crash on a valid kernel, which must cost only that workload.
        self._evolution = Forked(lambda: Evolution(options.seed), threads=1)
        self._waiting: dict[Search, list[Candidate]] = defaultdict(list)

    def propose(self, search: Search) -> Candidate | None:
        for rounds in range(_FRUITLESS_ROUNDS + 1):
            if rounds:
                self._waiting[search] = self._round(search)
            for candidate in self._waiting[search]:
                if search.is_new(candidate):
                    return candidate
        return None

    def close(self) -> None:
        self._evolution.close()

    def _round(self, search: Search) -> list[Candidate]:
        template, seed = search.task.auto_schedule, search.random.randrange(1, 2**31)
        measured = [(r.knobs, r.seconds) for r in search.records if r.template_id == template.id]
        timeout_s = max(0, min(_LONGEST_ROUND_S, search.deadline - time.monotonic()))
        try:
            found = self._evolution.call(timeout_s, Evolution.round, template, measured, seed)
        except CallFailed as failure:
            logging.getLogger(__name__).warning("MetaSchedule gave up: %s", failure.message)
            return []
        return [Candidate(template, knobs) for knobs in found]


class Evolution:
    """TVM's state. Its database is rebuilt from our records, and its cost model serves them all."""

    def __init__(self, seed: int) -> None:
        np.random.seed(seed % 2**32)  # The cost model draws from it until it is warm.
        self._model = meta_schedule.cost_model.XGBModel(
            num_warmup_samples=_WARM_UP, early_stopping_rounds=10, num_tuning_cores=1
        )
        self._databases: dict[Any, Any] = defaultdict(meta_schedule.database.MemoryDatabase)
        self._known: set[Candidate] = set()

    def round(self, template: AutoScheduleTemplate, measured: Measured, seed: int) -> list[Knobs]:
        strategy = meta_schedule.search_strategy.EvolutionarySearch(
            population_size=_POPULATION,
            init_min_unmeasured=_POPULATION // 2,
            genetic_num_iters=_GENERATIONS,
            eps_greedy=0.25,
        )
        # On several threads a seed does not repeat. But a GPU's rounds take seconds on one.
        threads = allowed_cores() if template.target.is_gpu else 1
        context = template.context(seed, strategy, threads)
        database = self._databases[template.workload]
        self._learn(template, measured, context, database)
        # A new search knows nothing of earlier picks, so it must look past those that are measured.
        wanted = _ROUND + len(measured)
        context.pre_tuning(wanted, wanted, template.sketches(), database, self._model)
        picks = [
            template.knobs_of(pick.sch) for pick in context.generate_measure_candidates() or ()
        ]
        return [knobs for knobs in picks if Candidate(template, knobs) not in self._known][:_ROUND]

    def _learn(
        self, template: AutoScheduleTemplate, measured: Measured, context: Any, database: Any
    ) -> None:
        workload, candidates, results = database.commit_workload(context.mod), [], []
        for knobs, seconds in measured:
            if Candidate(template, knobs) in self._known or not template.admits(knobs):
                continue
            self._known.add(Candidate(template, knobs))
            schedule, times = template.replay(knobs), [seconds or _FAILED_S]
            record = meta_schedule.database.TuningRecord(schedule.trace, workload, times)
            database.commit_tuning_record(record)
            arguments = meta_schedule.arg_info.ArgInfo.from_entry_func(schedule.mod)
            candidates.append(meta_schedule.MeasureCandidate(schedule, arguments))
            results.append(meta_schedule.runner.RunnerResult(times, None))
        self._model.update(context, candidates, results)
