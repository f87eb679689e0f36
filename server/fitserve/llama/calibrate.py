"""Settling threads, attention and ubatch by timing the real model, and measuring its cost model."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import median
from typing import TypeVar

from fitserve.core.calibration import Attention, Calibration, Choices
from fitserve.core.cost import TILED_ROWS, StepCost
from fitserve.core.plan import LlamaSettings
from fitserve.llama.contention import Contention
from fitserve.llama.fitting import fit_cost
from fitserve.llama.model import Model
from fitserve.llama.stopwatch import DEEP_CELLS, Stopwatch

Key = TypeVar("Key", bound=Hashable)

# Aimed below the promised 10 s, as the last batch may overrun.
BUDGET_SECONDS = 8.0
# The planner's guess stands unless another value beats it by more than timings scatter.
_MARGIN = 1.07
_MOST_ROUNDS = 7
# In the order of their use, as a big model leaves time for the first few only.
_DECODE_ROWS = (1, 4, 16, 2, 8, 3, 6, 12, 32, 5, 7)
_MOST_ROWWISE = 9
_PACK_ROWS = (64, 128, 256, 512, 96, 192, 384, 1024, 2048, 4096, 8192)
# A chat reads about this many prompt tokens for each that it writes.
_PROMPT_TOKENS_PER_TOKEN = 4


def calibrate(
    settings: LlamaSettings, choices: Choices, progress: Callable[[float], None] | None = None
) -> Calibration:
    """Loads the model. `progress` gets the share of the time that is used. Raises as `Model` does."""
    with Model(settings) as model:
        return _Calibrator(model, settings, choices, progress or (lambda _: None)).run()


class _Calibrator:
    def __init__(
        self, model: Model, settings: LlamaSettings, choices: Choices, progress: Callable[[float], None]
    ) -> None:
        self._model = model
        self._settings = replace(settings, n_ubatch=max(choices.n_ubatch))
        self._choices = choices
        self._progress = progress
        self._started = time.perf_counter()
        self._reasons: dict[str, str] = {}
        self._contention = Contention(max(choices.n_threads_batch))
        self._generates = settings.task == "generate"
        # The quickest that a row has been, to tell beforehand whether a batch fits the time left.
        self._row_seconds = 0.0

    def run(self) -> Calibration:
        choices = self._choices
        with self._stopwatch(choices.attention[0]) as watch:
            # The first batch also pays for page faults and for starting the threads.
            self._batch(watch, 1)
            rows = min(8 if self._generates else 64, watch.most_rows)
            self._row_seconds = self._batch(watch, rows) / rows
            n_threads, n_threads_batch = self._choose_threads(watch)
        self._settings = replace(self._settings, n_threads=n_threads, n_threads_batch=n_threads_batch)
        attention = self._choose_attention()
        with self._stopwatch(attention) as watch:
            self._batch(watch, 1)
            rowwise = self._choose_rowwise_batch(watch) if self._generates else 1
            watch.set_rowwise_batch(rowwise)
            cost, timed = self._measure_steps(watch) if self._generates else self._measure_packs(watch)
        self._progress(1.0)
        n_ubatch, disturbed = self._choose_ubatch(timed), self._contention.is_high()
        return Calibration(
            n_threads, n_threads_batch, rowwise, n_ubatch, attention, cost, self._reasons, disturbed
        )

    def _stopwatch(self, attention: Attention) -> Stopwatch:
        return Stopwatch(self._model, replace(self._settings, **vars(attention)))

    def _batch(self, watch: Stopwatch, rows: int) -> float:
        return watch.fresh(rows, 1) if self._generates else watch.passages(rows)

    def _choose_threads(self, watch: Stopwatch) -> tuple[int, int]:
        def timed(threads: int, rows: int) -> float:
            watch.set_threads(threads, threads)
            return self._batch(watch, rows)

        chosen = []
        batch_rows = self._rows_within(0.15, (8, 16, 32, 64, 128), watch)
        for name, candidates, rows, until in (
            ("n_threads", self._choices.n_threads, 1, 0.1),
            ("n_threads_batch", self._choices.n_threads_batch, batch_rows, 0.22),
        ):
            trials = {threads: partial(timed, threads, rows) for threads in candidates}
            seconds = self._time(trials, until, rounds=3) if len(trials) > 1 else {}
            chosen.append(
                self._fastest(
                    name,
                    candidates,
                    seconds,
                    f"a step of {rows} tokens" if rows > 1 else "a token",
                    _threads_name,
                )
            )
        return chosen[0], chosen[1]

    def _choose_attention(self) -> Attention:
        def timed(attention: Attention) -> float:
            with self._stopwatch(attention) as watch:
                return self._attention_seconds(watch, attention)

        candidates, seconds = self._choices.attention, {}
        for attention in candidates if len(candidates) > 1 else ():
            if self._used() > 0.25:
                break
            seconds[attention] = timed(attention)
        # They cannot take turns, as each needs a context. So a guess that loses is heard again.
        if seconds and min(seconds.values()) * _MARGIN < seconds[guess := candidates[0]]:
            seconds[guess] = min(seconds[guess], timed(guess))
        work = "a chat's token with the pool full" if self._generates else "a batch of passages"
        best = self._fastest("flash_attn", candidates, seconds, work, _attention_name)
        if "flash_attn" in self._reasons and len({(each.type_k, each.type_v) for each in seconds}) > 1:
            self._reasons["type_k"] = self._reasons["type_v"] = self._reasons["flash_attn"]
        return best

    def _attention_seconds(self, watch: Stopwatch, attention: Attention) -> float:
        rows = self._rows_within(0.2, (8, 16, 32, 64, 128, 256), watch)
        if not self._generates or self._model.has_encoder:
            return min(self._batch(watch, rows) for _ in range(2))
        alone = min(watch.fresh(1, 1) for _ in range(2))
        filled = watch.fill(DEEP_CELLS)
        beside = min(watch.beside() for _ in range(2))
        # Without flash attention every row pays for the whole pool, which is larger in use.
        unseen = 0 if attention.flash_attn else max(beside - alone, 0) * (self._settings.n_ctx / filled - 1)
        prompt_token = watch.deep(rows, 0) / rows
        return (beside + watch.deep(1, 1)) / 2 + _PROMPT_TOKENS_PER_TOKEN * prompt_token + max(unseen, 0)

    def _choose_rowwise_batch(self, watch: Stopwatch) -> int:
        """Block kernels are at their best on an even count, so a tie there gives away the next one too."""

        def timed(rows: int, rowwise: bool) -> float:
            watch.set_rowwise_batch(rows if rowwise else 1)
            return watch.fresh(rows, min(rows, watch.most_outputs))

        chosen, until = 1, self._used() + 0.15
        for rows in range(2, min(_MOST_ROWWISE, watch.most_rows), 2):
            trials = {rowwise: partial(timed, rows, rowwise) for rowwise in (True, False)}
            seconds = self._time(trials, until, rounds=3, at_least=2)
            if seconds[True] > seconds[False] * (1 / _MARGIN**2 if rows == 2 else _MARGIN):
                break
            chosen = rows + 1
            self._reasons.setdefault(
                "rowwise_batch",
                f"Timed on this model: a step of {rows} tokens took {seconds[True] * 1000:.3g} ms row by row "
                f"and {seconds[False] * 1000:.3g} ms with llama.cpp's kernels for batches.",
            )
            if self._used() > until:
                break
        return chosen

    def _measure_steps(self, watch: Stopwatch) -> tuple[StepCost, dict[int, float]]:
        """The cost model, and the seconds of the sizes that were really timed."""
        few = min(4, watch.most_rows)
        tile = min(TILED_ROWS, watch.most_rows)
        one_token = {1: partial(watch.fresh, 1, 1)}
        early = self._time(one_token, self._used() + 0.06)[1]
        depth, deep = 0, {}
        if not self._model.has_encoder:
            depth = watch.fill(DEEP_CELLS)
            runs = {rows: partial(watch.deep, rows, 0) for rows in (few, tile)}
            deep = self._time(runs, self._used() + 0.15, 3, rows_of=lambda rows: rows)
        # Shapes are (rows, outputs).
        small = [(rows, min(rows, watch.most_outputs)) for rows in _DECODE_ROWS if rows <= watch.most_rows]
        trials = {shape: partial(watch.fresh, *shape) for shape in (*small[:3], (tile, 0), *small[3:])}
        seconds = self._time(
            trials, 0.75 if len(self._choices.n_ubatch) > 1 else 0.88, rows_of=lambda s: s[0]
        )
        large = {
            (rows, 0): partial(watch.fresh, rows, 0) for rows in sorted(self._choices.n_ubatch) if rows > tile
        }
        seconds |= self._time(large, 0.88, 1, rows_of=lambda shape: shape[0], at_least=0)
        # The predicted speed rests on this one, and a disturbance only ever adds time.
        seconds[1, 1] = min(early, self._time(one_token, 1, rounds=15)[1])
        cost = fit_cost(seconds, deep, depth, self._choices.estimate)
        return cost, {rows: cost.rows_seconds(rows) for rows, _ in seconds}

    def _measure_packs(self, watch: Stopwatch) -> tuple[StepCost, dict[int, float]]:
        sizes = [min(rows, watch.most_rows) for rows in _PACK_ROWS]
        seconds = self._time(
            {rows: partial(watch.passages, rows) for rows in sizes}, 1, rows_of=lambda rows: rows
        )
        return StepCost(tuple(sorted(seconds.items()))), seconds

    def _choose_ubatch(self, timed: Mapping[int, float]) -> int:
        candidates = self._choices.n_ubatch
        seconds = {rows: timed[rows] / rows for rows in candidates if rows in timed}
        return self._fastest("n_ubatch", candidates, seconds, "a prompt token", "batches of {}".format)

    def _fastest(
        self,
        setting: str,
        candidates: Sequence[Key],
        seconds: Mapping[Key, float],
        work: str,
        name: Callable[[Key], str],
    ) -> Key:
        guess = candidates[0]
        if guess not in seconds or len(seconds) < 2 or self._contention.is_high():
            return guess
        best = min(seconds, key=lambda each: seconds[each] * (1 if each == guess else _MARGIN))
        other = min((each for each in seconds if each != best), key=seconds.__getitem__)
        self._reasons[setting] = (
            f"Timed on this model: {work} took {seconds[best] * 1000:.3g} ms with {name(best)} "
            f"and {seconds[other] * 1000:.3g} ms with {name(other)}."
        )
        return best

    def _time(
        self,
        trials: Mapping[Key, Callable[[], float]],
        until: float,
        rounds: int = _MOST_ROUNDS,
        rows_of: Callable[[Key], int] = lambda _: 0,
        at_least: int = 1,
    ) -> dict[Key, float]:
        """Medians over rounds of all the trials, until this share of the budget is used.

        Taking turns spreads a disturbance over all of them. Trials that time left no room for are missing.
        """
        samples: dict[Key, list[float]] = {}
        for _ in range(rounds):
            for key, trial in trials.items():
                expected = samples[key][-1] if key in samples else rows_of(key) * self._row_seconds
                if len(samples) >= at_least and self._used() + expected / BUDGET_SECONDS > until:
                    continue
                samples.setdefault(key, []).append(trial())
                if rows := rows_of(key):
                    self._row_seconds = min(self._row_seconds, samples[key][-1] / rows)
                self._progress(min(self._used(), 1.0))
        return {key: median(each) if len(each) > 2 else min(each) for key, each in samples.items()}

    def _rows_within(self, seconds: float, sizes: Sequence[int], watch: Stopwatch) -> int:
        rows = max((rows for rows in sizes if rows * self._row_seconds <= seconds), default=sizes[0])
        return min(rows, watch.most_rows)

    def _used(self) -> float:
        return (time.perf_counter() - self._started) / BUDGET_SECONDS


def _threads_name(threads: int) -> str:
    return f"{threads} threads" if threads > 1 else "1 thread"


def _attention_name(attention: Attention) -> str:
    types = "/".join(dict.fromkeys((attention.type_k, attention.type_v)))
    return f"flash attention {'on' if attention.flash_attn else 'off'} ({types} KV)"
