"""Arm NN's option keys, and what the delegate needs of LiteRT."""

import sys

import pytest
from ai_edge_litert.interpreter import Interpreter

import shoal
from shoal import demo
from shoal.delegate.options import DelegateOptions, read_options

from support.cluster import plugin


def test_arm_nns_keys_are_read_from_text():
    given = {
        "backends": "GpuAcc, CpuAcc",
        "number-of-threads": "3",
        "dynamic-backends-path": "a:b",
        "reduce-fp32-to-fp16": "True",
        "gpu-tuning-level": 1,
        "gpu-tuning-file": "tuned",
        "cached-network-filepath": "programs",
        "disable-tflite-runtime-fallback": True,
        "logging-severity": "info",
    }
    gpu = {"fp16": True, "tuning": "rapid", "tuning_file": "tuned", "cache_file": "programs"}
    by_backend = {"CpuAcc": {"fp16": True}, "GpuAcc": gpu}
    assert read_options(given) == DelegateOptions(
        ["GpuAcc", "CpuAcc"], 3, ["a", "b"], by_backend, fallback=False, is_verbose=True
    )


def test_a_key_with_no_meaning_here_warns():
    with pytest.warns(UserWarning, match="enable-fast-math has no effect") as caught:
        shoal.Delegate({"enable-fast-math": "true"})
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"number-of-thread": 1}, "no option 'number-of-thread': did you mean number-of-threads"),
        ({"number-of-threads": "many"}, "number-of-threads cannot be 'many'"),
        ({"number-of-threads": -1}, "threads"),
        ({"reduce-fp32-to-fp16": "maybe"}, "it is one of true, 1, false, 0"),
        ({"backends": "CpuAc"}, "CpuAcc"),
    ],
)
def test_a_wrong_option_is_refused_at_once(options, message):
    with pytest.raises(shoal.ShoalError, match=message):
        shoal.Delegate(options)


def test_a_plug_in_from_a_folder_claims_its_part_and_the_rest_is_told(tmp_path, capsys):
    plugin(tmp_path, "Npu", supports="node.op.kind == 'Conv'")
    options = {"backends": "Npu", "dynamic-backends-path": tmp_path, "logging-severity": "info"}
    delegate = shoal.Delegate(options)
    Interpreter(demo.MODEL, experimental_delegates=[delegate])
    assert delegate.delegated_operators == [0, 1]
    assert "LiteRT runs SOFTMAX (operator 3): Npu: not its kind" in capsys.readouterr().err


def test_an_untested_litert_is_refused(monkeypatch):
    monkeypatch.setattr("shoal.delegate.abi.version", lambda package: "2.40.0")
    with pytest.raises(shoal.BackendError, match=r"tested with LiteRT 2\.4, not 2\.40\.0"):
        shoal.Delegate()


def test_without_litert_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    with pytest.raises(shoal.BackendError, match=r"pip install 'shoal\[litert\]'"):
        shoal.Delegate()


def test_a_missing_model_is_named():
    with pytest.raises(shoal.ModelError, match=r"absent\.tflite"):
        shoal.Delegate().identify_operators_to_delegate("absent.tflite")
