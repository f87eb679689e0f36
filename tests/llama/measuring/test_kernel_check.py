import ctypes

import pytest

from fitserve.core.errors import KernelsUnavailable
from fitserve.llama.bindings import extension
from fitserve.llama.measuring import kernel_check
from fitserve.llama.measuring.kernel_check import choose_kernels
from tests.support.kernels import best_set


def test_the_best_kernels_of_this_cpu_are_chosen():
    choice = choose_kernels()
    assert (choice.name, choice.is_fault) == (best_set(), False)


@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_a_result_that_differs_rules_them_out(factor, monkeypatch):
    real, factors = kernel_check._results, iter([factor])
    monkeypatch.setattr(
        kernel_check, "_results", lambda case: [*(found := real(case))[:-1], found[-1] * next(factors, 1)]
    )
    choice = choose_kernels()
    assert (choice.name, choice.is_fault) == ("stock", True)
    assert "differ from llama.cpp's" in choice.reason


def test_another_release_of_the_binding_is_refused(monkeypatch):
    monkeypatch.setattr(extension, "version", lambda _: "0.3.39")
    with pytest.raises(KernelsUnavailable, match=r"not 0\.3\.39"):
        extension.kernel_library.__wrapped__(best_set())


@pytest.mark.parametrize(
    ("symbol", "answer", "cause"),
    [
        (b"ggml_version", b"1.1.0", "another version"),
        (b"ggml_commit", b"0123abc", "another version"),
        (b"ggml_tensor_overhead", 400, "lays out its structs"),
    ],
)
def test_another_llama_cpp_is_refused(symbol, answer, cause, monkeypatch):
    text = ctypes.create_string_buffer(answer)
    value = answer if isinstance(answer, int) else ctypes.addressof(text)
    stand_in, real = ctypes.CFUNCTYPE(ctypes.c_size_t)(lambda: value), extension._find_symbol
    address = ctypes.cast(stand_in, ctypes.c_void_p).value
    monkeypatch.setattr(extension, "_find_symbol", lambda name: address if name == symbol else real(name))
    with pytest.raises(KernelsUnavailable, match=cause):
        extension.kernel_library.__wrapped__(best_set())


def test_missing_libraries_mean_stock(tmp_path, monkeypatch):
    monkeypatch.setattr(extension, "native_folder", lambda: tmp_path)
    monkeypatch.setattr(extension, "_base", extension._base.__wrapped__)
    choice = choose_kernels()
    assert (choice.name, choice.is_fault) == ("stock", True)
    assert "this installation lacks them" in choice.reason
