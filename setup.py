"""Maps the top-level planning/ and inference/ folders into the package; pyproject.toml holds the rest."""

from setuptools import find_packages, setup

# Both names belong to other PyPI projects, so they install as pcaunet.planning and pcaunet.inference.
NESTED = {"pcaunet.planning": "planning", "pcaunet.inference": "inference"}

setup(
    packages=sorted({*find_packages(include=["pcaunet", "pcaunet.*"]), *NESTED}),
    package_dir={"pcaunet": "pcaunet", **NESTED},
    package_data={
        "pcaunet": ["py.typed", "bundled/NOTICE", "bundled/*.json", "bundled/fold_*/*"],
        "pcaunet.reporting": ["templates/*"],
    },
)
