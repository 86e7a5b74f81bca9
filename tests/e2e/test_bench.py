"""Tests examples/bench.py, at sizes that are too small to say anything about speed."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import bench
from benchmark.report import summarise, table
from benchmark.run import build_llama
from benchmark.settings import CONTENDERS, SCENARIOS, Measurement, Workload
from ranks import run_command

TINY = ["--accelerator=cpu", "--preset=tiny", "--depth=2", "--sequence-length=16", "--rounds=1", "--steps=2"]
WORKLOAD = Workload(
    scenario=SCENARIOS["accumulation"],
    accelerator="cpu",
    ranks=2,
    preset="tiny",
    depth=1,
    batch_size=1,
    sequence_length=10,
    warm_up_steps=1,
    timed_steps=3,
    yafsdp_options={},
)


def run_bench(folder, *arguments):
    command = [sys.executable, bench.__file__, *TINY, *arguments]
    done = run_command(command, folder)
    return done, json.loads(Path(folder, "outputs/bench/results.json").read_text())["rows"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenarios", "contenders", "count"),
    [
        (["bf16"], CONTENDERS, 7),
        (["accumulation", "adapters", "muon"], ["yafsdp", "ddp", "fsdp1", "fsdp2"], 11),
        (["experts"], ["yafsdp", "yafsdp-gathered", "ddp", "fsdp2"], 4),
    ],
    ids=["contenders", "scenarios", "experts"],
)
def test_all_contenders_do_the_same_work(tmp_path, scenarios, contenders, count):
    done, rows = run_bench(tmp_path, "--scenarios", *scenarios, "--contenders", *contenders)
    assert done.returncode == 0, done.stderr
    assert len({(row["scenario"], row["contender"]) for row in rows}) == count  # FSDP1 cannot run Muon.
    assert all(row["loss_agrees"] and row["tokens_per_second"] > 0 and row["peak_bytes"] > 0 for row in rows)
    assert len({round(row["last_loss"], 4) for row in rows if row["contender"] == "ddp"}) == len(scenarios)
    assert (tmp_path / "outputs/bench/chart.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "outputs/bench/results.md").read_text() in done.stdout


@pytest.mark.slow
def test_a_contender_that_fails_is_reported_and_the_others_finish(tmp_path):
    done, rows = run_bench(
        tmp_path, "--scenarios=fp32", "--contenders", "yafsdp", "ddp", '--options={"layers": ["No"]}'
    )
    assert done.returncode == 1
    assert "fp32: YaFSDP failed" in done.stderr
    assert [row["contender"] for row in rows] == ["ddp"]


def test_scenarios_change_the_model(monkeypatch):
    adapted = build_llama(replace(WORKLOAD, scenario=SCENARIOS["adapters"]))
    assert {name.split(".")[-2] for name, p in adapted.named_parameters() if p.requires_grad} == {"down", "up"}
    assert not adapted.blocks[0].feed_forward.up.weight.requires_grad

    compiled = []
    monkeypatch.setattr("llama.Block.compile", lambda block: compiled.append(block))
    llama = build_llama(replace(WORKLOAD, scenario=SCENARIOS["compiled"]))
    assert compiled == list(llama.blocks)


@pytest.mark.parametrize("wrong_loss", [4.01, float("nan")])
def test_the_report_takes_medians_and_marks_a_loss_that_differs_at_any_step(wrong_loss):
    first = Measurement(step_seconds=[0.1, 0.2, 9.0], losses=[5.0, 4.0, 3.0], peak_bytes=1_000_000)
    second = replace(first, step_seconds=[0.4, 0.4, 0.4], peak_bytes=2_000_000)
    rounds = {"yafsdp": [first, replace(second, losses=[5.0, wrong_loss, 3.0])], "ddp": [first, second]}
    ours, ddp = summarise("accumulation", WORKLOAD, rounds)
    assert (ours.loss_agrees, ddp.loss_agrees) == (False, True)
    assert (ddp.step_seconds, ddp.fastest_round, ddp.tokens_per_second, ddp.peak_bytes) == (0.4, 0.2, 200, 2_000_000)
    assert ["DIFFERS" in line for line in table([ours, ddp]).splitlines()] == [False, False, True, False]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--rounds=0", "1 or more"),
        ("--options=zero_stage=2", "not a JSON object"),
        ('--options={"zero_stge": 2}', "zero_stge"),
    ],
)
def test_bad_arguments_are_refused_before_any_run(monkeypatch, capsys, argument, message):
    monkeypatch.setattr(sys, "argv", ["bench.py", argument])
    with pytest.raises(SystemExit):
        bench.parse_arguments()
    assert message in capsys.readouterr().err
