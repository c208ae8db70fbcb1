"""The scripts in examples/, run as a user would. Each fails by itself if the two models disagree."""

import runpy
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(script, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    return capsys.readouterr().out


def test_training_gives_the_same_losses(monkeypatch, capsys):
    assert run("train.py", monkeypatch, capsys).count("The losses agree") == 2


def test_graph_networks_give_the_same_losses(monkeypatch, capsys):
    pytest.importorskip("torch_geometric")
    assert run("graphs.py", monkeypatch, capsys, "--nodes=500").count("The losses agree") == 3


def test_a_recommender_gives_the_same_losses(monkeypatch, capsys):
    small = "--tables=2", "--rows=1000", "--samples=64", "--steps=20"
    assert "The losses agree" in run("recommender.py", monkeypatch, capsys, *small)


@pytest.mark.slow  # downloads 100 MB of weights
def test_resnet50_gives_the_same_logits(monkeypatch, capsys):
    pytest.importorskip("transformers")
    printed = run("resnet50.py", monkeypatch, capsys)
    assert "convert switched 2 of the layers" in printed
    assert "The logits agree" in printed
