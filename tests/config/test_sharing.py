"""Adapters in models.yaml, and which names share a loaded model."""

import pytest

from fitserve.config.settings import load_settings
from fitserve.core.errors import SettingsError
from fitserve.core.sharing import bases_of, to_load


def models_of(folder, text, **flags):
    (folder / "models.yaml").write_text(f"models:\n{text}")
    return load_settings({"config": folder / "models.yaml", **flags}, {}).models


def test_names_that_differ_only_in_adapters_and_defaults_load_once(tmp_path):
    text = """
      pirate: {model: base, lora: [./pirate, "org/rum:0.5"], system: Arr., idle_unload: 9m}
      base: {model: org/base, ctx_size: 512, idle_unload: 1m}
      spelled: {model: org/base, ctx_size: 512, lora_scaled: "org/rum:2", idle_unload: 0}
      longer: {model: base, lora: org/rum, ctx_size: 1024}
      plain: org/other
      twin: org/other
    """
    models = models_of(tmp_path, text)
    assert models["pirate"].lora == ((str(tmp_path / "pirate"), 1), ("org/rum", 0.5))
    assert list(bases_of(models).values()) == ["base", "base", "base", "longer", "plain", "twin"]
    loaded = to_load(models)
    assert [reference for reference, _ in loaded["base"].lora] == [str(tmp_path / "pirate"), "org/rum"]
    assert (loaded["base"].idle_unload, loaded["base"].system) == (540, None)
    assert to_load(loaded) == loaded
    assert models_of(tmp_path, text, model=["pirate"]) == {"pirate": models["pirate"]}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("  a: {model: b, lora: x}\n  b: {model: a, lora: y}", "each other's base"),
        ("  a: {model: org/a, lora: 'org/x:101'}", "should have a scale from -100 to 100"),
        ("  a: {model: org/a, lora: {path: x}}", r"models\.a\.lora: .* should be REF or REF:SCALE"),
    ],
)
def test_mistakes_are_named(tmp_path, text, said):
    with pytest.raises(SettingsError, match=said):
        models_of(tmp_path, text)
