"""Read a YAML config as LightningCLI and Hydra do, and tell what is wrong with it without showing its credentials."""

from __future__ import annotations

import json
import re
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import yaml

from datafetch.cli.arguments import UsageError
from datafetch.values.secrets import HIDDEN, remember_secrets, without_secrets

_TAG = "tag:yaml.org,2002:"
# A password that begins with `!`, `*` or `&` is taken for a tag or an alias, which the error then quotes.
_QUOTED_NAME = re.compile(rf"((?:tag|handle|alias|anchor) )(?!'{_TAG})('[^']*'|\"[^\"]*\")")


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Both libraries leave dates and times as text, and take `1e-3` for a number. OmegaConf also saves paths."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag != f"{_TAG}timestamp"]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, TypeError, AttributeError, KeyError):  # such as `!!timestamp 2024-02-30`
            problem = f"found no valid {node.tag.removeprefix(_TAG)}"
            raise yaml.constructor.ConstructorError(None, None, problem, node.start_mark) from None

    def construct_path(self, name: str, node: Any) -> str:
        return str((PureWindowsPath if "Windows" in name else PurePosixPath)(*self.construct_sequence(node)))


_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"^[-+]?\d[\d_]*(\.[\d_]*)?[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_multi_constructor(f"{_TAG}python/object/apply:pathlib.", _Loader.construct_path)


class _Dumper(yaml.SafeDumper):  # type: ignore[misc]
    """Quotes every text, so that no reader takes one for a number."""


_Dumper.add_representer(str, lambda dumper, text: dumper.represent_scalar(f"{_TAG}str", text, style='"'))


def read_config(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            config = yaml.load(file, _Loader)
    except yaml.YAMLError as error:
        raise wrong_config(path, error) from None
    remember_credentials(config)
    return config


def as_text(config: Any) -> str:
    options = {"default_flow_style": True, "sort_keys": False, "allow_unicode": True, "width": 1 << 30}
    return str(yaml.dump(config, Dumper=_Dumper, **options))


def remember_credentials(config: Any) -> None:
    """Have the credentials at any depth of a config hidden from now on, however a library's message spells them."""
    waiting: list[tuple[tuple[str, ...], Any]] = [((), config)]
    seen = set()  # An alias may lead back to its own anchor.
    for names, node in waiting:
        if isinstance(node, dict | list) and id(node) not in seen:
            seen.add(id(node))
            items = node.items() if isinstance(node, dict) else [(None, item) for item in node]
            waiting += [(names if key is None else (*names, str(key)), item) for key, item in items]
        elif type(node) in (str, int, float):
            text = str(node)
            for spelling in dict.fromkeys((text, repr(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1])):
                remember_secrets(spelling, names)


def wrong_config(path: Path, error: Exception | str) -> UsageError:
    """The error to raise for what a library has said of a config."""
    if isinstance(error, yaml.MarkedYAMLError):
        # The error's own text may quote the line.
        mark, said = error.problem_mark, " ".join(filter(None, (error.context, error.problem)))
        file = mark.name if mark and Path(mark.name).name != path.name and Path(mark.name).is_file() else path
        where = f", in line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        said = _QUOTED_NAME.sub(rf"\1{HIDDEN} (put a text that begins with !, * or & in quotes)", said)
        message = f"{file} is not valid YAML in UTF-8{where}: {said}"
    elif isinstance(error, yaml.YAMLError):
        message = f"{path} is not valid YAML in UTF-8: {error}"
    else:
        message = f"In {path}: {error}"
    return UsageError(" ".join(without_secrets(message).split()))
