from pathlib import Path

from setuptools import find_packages, setup

# The executor uses Thunder's internals, which change from one release to the next. This one refuses Python 3.14.
THUNDER = 'lightning-thunder==0.2.6; python_version < "3.14"'

setup(
    name="fxfuser",
    version="0.1.0",
    description="A torch.compile backend that fuses FX graphs into readable numba-cuda kernels",
    long_description=(Path(__file__).parent / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["fxfuser", "fxfuser.*"]),
    package_data={"fxfuser": ["py.typed"], "fxfuser.inspection.viewer": ["*.html", "*.css", "*.js", "vendor/*"]},
    # torch has no upper bound, or pip would replace a newer one, and break the packages that were built for it.
    install_requires=["torch>=2.11", "numba-cuda>=0.30.4,<0.31", "networkx>=3.0", "numpy>=2.0", "sympy", "tqdm"],
    extras_require={
        # NVVM and nvJitLink, for the CUDA version that torch was built with.
        "cu12": ["numba-cuda[cu12]"],
        "cu13": ["numba-cuda[cu13]"],
        "thunder": [THUNDER],
        "demo": ["transformers>=5.17,<6"],
        "bench": ["transformers>=5.17,<6", "matplotlib>=3.8", THUNDER],
        "test": [
            "matplotlib>=3.8",
            "pytest",
            "pytest-xdist",
            "expecttest",
            "hypothesis",
            "transformers>=5.17,<6",
            "playwright",
            *("accelerate", "diffusers", "lightning", "peft", "torchao"),  # For the recipes in the docs.
            "setuptools>=70.1",
            THUNDER,
        ],
        "lint": ["ruff>=0.17,<0.18", "mypy>=2.5,<2.6", "import-linter>=2.6"],
    },
    entry_points={"torch_dynamo_backends": ["fxfuser = fxfuser.backend:fxfuser"]},
)
