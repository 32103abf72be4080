"""Read the facts of any `nn.Module`: those of its layers, and those of the library's model inside it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from datafetch.integrations.models import own_code, timm, torchvision, transformers
from datafetch.integrations.models.wrappers import class_of, unwrapped
from datafetch.interrupts import faults
from datafetch.records.alerts import reason_for
from datafetch.records.model import ModelFacts
from datafetch.records.run import Run
from datafetch.values.fields.roles import has_word
from datafetch.values.packages import is_from

_LIBRARIES = (transformers, timm, torchvision)
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NOT_TOKENS = {"pos", "position", "positional", "wpe", "pe", "type", "segment", "time", "relative", "bias"}


def note_model(run: Run, model: Any, *, may_read_weights: bool = True) -> None:
    """Keep a model's facts in `run.model`, or a note if they cannot be read. It never raises.

    Without `may_read_weights` no tensor's values are read, so nothing waits for a device.
    """
    if not isinstance(model, nn.Module):
        return
    try:
        run.model = model_facts(model, may_read_weights)
    except faults() as error:
        note = f"The data was not checked against {type(model).__name__}: reading it raised {reason_for(error)}."
        run.notes[note] = None


def model_facts(model: nn.Module, may_read_weights: bool = True) -> ModelFacts:
    model = unwrapped(model)
    layers = [one for one in model.modules() if isinstance(one, _LAYERS)]
    tables = [
        one.num_embeddings
        for name, one in model.named_modules()
        if isinstance(one, nn.Embedding | nn.EmbeddingBag) and not has_word(_own_name(name), _NOT_TOKENS)
    ]
    found: dict[str, Any] = {"vocabulary": max(tables, default=None)}
    found |= {"may_convert": own_code.may_convert(model), "has_own_loss": own_code.has_own_loss(model)}
    if layers:
        found |= {"outputs": _width(layers[-1]), "outputs_are_sure": _runs_last(model, layers[-1])}
    known = list(_library_models(model))
    # Of several, such as a teacher and a student, it is not known which one gets which field.
    if len(known) == 1:
        library, inner = known[0]
        own, inside = library.facts(inner, may_read_weights), set(map(id, inner.modules()))
        if any(id(layer) not in inside for layer in layers):
            own = {name: fact for name, fact in own.items() if not name.startswith("outputs")}
        elif library is not transformers:
            # Without its head, a backbone ends in a layer that gives features.
            own.setdefault("outputs_are_sure", _is_head(inner, layers[-1]) if layers else False)
        found |= own | {"is_wrapped": inner is not model}
    return ModelFacts(class_of(model).__name__, **found)


def _own_name(path: str) -> str:
    """The last name in a module's path, other than those that FSDP's and the checkpoint's wrappers add."""
    return next((name for name in reversed(path.split(".")) if not name.endswith("_wrapped_module")), "")


def _width(layer: nn.Module) -> int | None:
    return (layer.out_features if isinstance(layer, nn.Linear) else int(layer.out_channels)) or None  # type: ignore[arg-type]


def _runs_last(model: nn.Module, layer: nn.Module) -> bool:
    """Whether the order of running is known: at each level there is a Sequential, or just one part with layers."""
    modules = list(model.modules())
    # A head of another class, such as a tensor-parallel one, may follow. Sharding may have flattened its weight.
    if any(_may_be_a_head(one) for one in modules[modules.index(layer) + len(list(layer.modules())) :]):
        return False
    while model is not layer:
        parts = [part for part in model.children() if any(isinstance(one, _LAYERS) for one in part.modules())]
        if not parts or (len(parts) > 1 and type(model).forward is not nn.Sequential.forward):
            return False
        model = parts[-1]
    return True


def _may_be_a_head(module: nn.Module) -> bool:
    return not is_from(class_of(module), "torch.nn") and next(module.parameters(recurse=False), None) is not None


def _is_head(model: nn.Module, layer: nn.Module) -> bool:
    name = next(name for name, one in model.named_modules() if one is layer)
    return name.partition(".")[0] in ("fc", "head", "heads", "classifier", "aux_classifier")


def _library_models(module: nn.Module) -> Iterator[tuple[Any, nn.Module]]:
    """The outermost modules that a known library made, each with the file that reads it."""
    library = next((one for one in _LIBRARIES if one.owns(module)), None)
    if library is not None:
        yield library, module
    else:
        for child in module.children():
            yield from _library_models(child)
