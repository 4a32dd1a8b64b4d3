"""The `sweep` keys."""

import dataclasses
from dataclasses import dataclass
from typing import Any, get_type_hints

from expt._base.validation import PositiveInt, check_value
from expt.errors import ConfigError, suggest


@dataclass(frozen=True)
class SweepSettings:
    """conf/expt_root.yaml says what each means."""

    parallel: PositiveInt = 1
    stop_on_failure: bool = False
    dry_run: bool = False
    wait: bool = True

    @classmethod
    def of(cls, node: Any) -> "SweepSettings":
        check_value("sweep", node, dict[str, Any])
        types = get_type_hints(cls, include_extras=True)
        for name, value in node.items():
            if name not in types:
                raise ConfigError(f"sweep.{name} is not a known key. {suggest(name, types, 'sweep.')}")
            check_value(f"sweep.{name}", value, types[name])
        return cls(**node)

    def changed(self) -> list[str]:
        return [f"sweep.{f.name}" for f in dataclasses.fields(self) if getattr(self, f.name) != f.default]
