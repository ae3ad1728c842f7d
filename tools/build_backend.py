"""scikit-build-core, asking for NVIDIA's wheels only where the machine lacks their contents."""

from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403
from toolchain import missing_wheels


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_wheel(config_settings) + missing_wheels()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_editable(config_settings) + missing_wheels()
