"""Which file of a repository is the model, however its publisher names and files what goes with it."""

import pytest

from fitserve.core.errors import ModelError
from fitserve.core.options import ModelOptions
from fitserve.models import open_source
from fitserve.models.hub import HubFiles

pytestmark = pytest.mark.usefixtures("home", "cache")

MODEL = {"kite-Q8_0.gguf": 8500, "kite-Q4_K_M.gguf": 4900}


def offered(tmp_path, sizes, selector=""):
    """The files that a repository with this listing offers, largest first."""
    HubFiles("org/Kite-GGUF", "a" * 40, sizes, str(tmp_path / "snapshot")).store()
    source = open_source(ModelOptions(model="org/Kite-GGUF" + (selector and f":{selector}")))
    return [model.weight_files[0] for model in source.weights.models]


@pytest.mark.parametrize(
    "pattern",
    [
        "eagle3-kite-{}.gguf", "dflash-kite-{}.gguf", "mtp-kite-{}.gguf", "mtp-{}.gguf", "kite-mtp-{}.gguf",
        "kite-{}-MTP.gguf", "MTP/kite-{}.gguf", "kite-DSpark-{}.gguf", "kite-draft-{}.gguf",
        "speculative/Kite-DFlash2-{}.gguf", "vocoder-kite-{}.gguf", "kite-LoRA-{}.gguf",
        "kite.mmproj-{}.gguf", "a-word-that-we-do-not-know-{}.gguf",
    ],
)  # fmt: skip
def test_a_companion_with_more_quantizations_is_not_the_model(tmp_path, pattern):
    small = {pattern.format(tag): size for tag, size in {"BF16": 1600, "Q8_0": 850, "Q4_0": 450}.items()}
    assert offered(tmp_path, MODEL | small) == [*MODEL]
    assert offered(tmp_path, MODEL | small, "Q8_0") == ["kite-Q8_0.gguf"]
    assert offered(tmp_path, MODEL | small, pattern.format("BF16")) == [pattern.format("BF16")]


def test_a_model_with_and_without_its_heads_is_one_model(tmp_path):
    with_heads = {"kite-MTP-Q8_0.gguf": 8700, "kite-MTP-Q4_K_M.gguf": 5000}
    assert offered(tmp_path, with_heads) == offered(tmp_path, MODEL | with_heads) == [*with_heads]
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "kite-Q8_0.gguf").touch()
    assert offered(tmp_path, MODEL | with_heads, "Q8_0") == ["kite-Q8_0.gguf"]


def test_publishers_labels_for_quantizations(tmp_path):
    sizes = MODEL | {"kite-UD-Q4_K_M.gguf": 5100, "kite-Q3KS.gguf": 3500, "kite.i1-IQ2_M.gguf": 2900}
    sizes |= {"kite-AD-Q5_K.gguf": 5700}
    assert len(offered(tmp_path, sizes)) == 5
    for selector in ("Q4_K_M", "UD-Q4_K_M", "Q3KS", "AD-Q5_K"):
        assert offered(tmp_path, sizes, selector) == [f"kite-{selector}.gguf"]
    assert offered(tmp_path, sizes, "q3_k_s") == ["kite-Q3KS.gguf"]


@pytest.mark.parametrize("other_size", [8500, 60_000])
def test_it_does_not_guess_between_two_models(tmp_path, other_size):
    sizes = {"hawk-Q8_0.gguf": 8500, "hawk-Q4_0.gguf": 4500, "owl-Q8_0.gguf": other_size}
    with pytest.raises(ModelError, match="holds several models"):
        offered(tmp_path, sizes, "Q8_0" if other_size == 8500 else "")
