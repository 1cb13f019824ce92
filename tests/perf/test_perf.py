import pytest
import torch

from perf import __main__ as cli
from perf import baseline, publish


def run(**times):
    results = [
        dict(
            suite="s",
            name=name,
            us=dict(ours=ours, floor=floor),
            spread=dict(ours=0.004, floor=0.004),
        )
        for name, (ours, floor) in times.items()
    ]
    return dict(version=1, gpu="Some GPU", results=results)


def test_a_ten_percent_slowdown_is_named_and_a_slower_card_is_not(capsys):
    before = run(first=(180, 170), second=(50, 44))
    assert baseline.report(before, run(first=(216, 204), second=(51, 44), new=(1, 1))) == 0
    assert baseline.report(before, run(first=(180, 170), second=(55, 44))) == 1
    slower = [line for line in capsys.readouterr().out.splitlines() if "SLOWER" in line]
    assert len(slower) == 1 and slower[0].endswith("s: second")


def test_update_keeps_the_cases_that_a_run_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(baseline, "FOLDER", tmp_path)
    order = [("s", "first"), ("s", "second")]
    baseline.update(run(first=(1.0, 1.0), second=(2.0, 2.0), retired=(5.0, 5.0)), order)
    baseline.update(run(first=(3.0, 3.0)), order)
    assert baseline.read("Some GPU") == run(first=(3.0, 3.0), second=(2.0, 2.0))


def test_a_gpu_with_no_baseline_gets_a_message(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Unheard-of GPU")
    assert cli.main(["--check"]) == 2
    assert "no baseline for Unheard-of GPU" in capsys.readouterr().err


def test_a_filter_that_matches_nothing_is_an_error():
    with pytest.raises(SystemExit):
        cli.main(["-k", "no such case"])


def test_the_baseline_has_every_case_and_the_docs_show_it():
    results = baseline.read(publish.GPU)["results"]
    assert [(r["suite"], r["name"]) for r in results] == [(c.suite, c.name) for c in cli.CASES]
    page = publish.PAGE.read_text(encoding="utf-8")
    assert publish.with_tables(page, results) == page
    assert all(f"<!-- {result['suite']} -->" in page for result in results)
