import json

import pytest
from torch._inductor import cpp_builder, exc

from quantpass.tools import cli, doctor

pytestmark = pytest.mark.real_sizes


def test_it_names_the_kernels_and_tests_them(capsys):
    assert cli.main(["doctor", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["cpu kernels"].startswith(("amx", "avx", "arm_dot", "portable"))
    assert 25 < float(found["fp8 on cpu"].split()[0]) < 35 < float(found["int8 on cpu"].split()[0]) < 50


def test_a_wrong_result_fails(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_self_test", lambda device, dtype: float("nan"))
    assert cli.main(["doctor"]) == 1
    assert "int8 on cpu is below 30 dB" in capsys.readouterr().out


def test_a_missing_compiler_fails_with_its_remedy(monkeypatch, capsys):
    def missing():
        raise exc.InvalidCxxCompiler()

    monkeypatch.setattr(cpp_builder, "get_cpp_compiler", missing)
    assert cli.main(["doctor"]) == 1
    assert "apt install g++" in capsys.readouterr().out


def test_more_threads_than_cores_are_pointed_out(monkeypatch):
    monkeypatch.setattr(doctor, "_devices", list)
    monkeypatch.setattr(doctor.torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(doctor.processor, "usable_cores", lambda: 2)
    assert "OMP_NUM_THREADS=2" in doctor.doctor()["processor"]
