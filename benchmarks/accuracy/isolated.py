"""Shrinks and judges one draw in a fork, so that a crash or a hang costs only that draw."""

import multiprocessing
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection

from badbatch.contract.report import Report
from benchmarks.accuracy.draw import Draw
from benchmarks.accuracy.judge import MARKS, Verdict, judge
from benchmarks.accuracy.result import report_in, shrink
from benchmarks.accuracy.scenario_judge import judge_scenario
from benchmarks.accuracy.scenarios import Scenario

MAX_SECONDS = 120


@dataclass(frozen=True)
class Judged:
    verdict: Verdict
    report: Report | None = None
    error: str = ""
    """Why there is no report. Such a draw misses every mark."""


def judged(draw: Draw | Scenario) -> Judged:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(draw, writer))
    process.start()
    writer.close()
    try:
        return reader.recv() if reader.poll(MAX_SECONDS) else _failed(f"over {MAX_SECONDS} s")
    except EOFError:
        return _failed("the process died")
    finally:
        process.kill()
        process.join()
        reader.close()


def _answer(draw: Draw | Scenario, writer: Connection) -> None:
    try:
        if isinstance(draw, Scenario):
            verdict, found = judge_scenario(draw)
            writer.send(Judged(verdict, report_in(found)))
        else:
            result = shrink(draw)
            writer.send(Judged(judge(draw, result), result.report))
    except Exception:
        writer.send(_failed(traceback.format_exc()))


def _failed(error: str) -> Judged:
    return Judged(Verdict(dict.fromkeys(MARKS, "no report")), error=error)
