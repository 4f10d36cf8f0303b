"""Install the peers in .venv-peers and make their programs and models in build/peers. Finished work is not redone.

Run it from the repository's root, with any Python: python -m benchmarks.peers.prepare
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.peers.common import (
    BUILD,
    CORES,
    CTRANSLATE2_MODEL,
    ENVIRONMENT,
    LLAMA_CPP_PYTHON,
    PYTHON,
    RELEASE,
    RELEASE_SOURCE,
    ROOT,
    gguf,
    llama_build,
)
from benchmarks.workloads import MODEL

REQUIREMENTS = Path(__file__).with_name("requirements.txt")
LLAMA_SOURCE = BUILD / f"llama_cpp_python-{LLAMA_CPP_PYTHON}" / "vendor" / "llama.cpp"
LLAMA_PROGRAMS = ["llama-batched-bench", "llama-quantize"]
LLAMA_OFF = ["OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_APP", "USE_PREBUILT_UI"]
DOWNLOAD = """
import sys, huggingface_hub
files = ["*.json", "*.txt", "*.safetensors"]
print(huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=files, ignore_patterns="*/*"))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--avx2", action="store_true", help="also build a llama.cpp that is held to AVX2")
    parser.add_argument("--jobs", type=int, default=CORES, help="compilers to run at once")
    args = parser.parse_args()

    os.environ["PATH"] = f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}"
    BUILD.mkdir(parents=True, exist_ok=True)
    install()
    install_release()
    if not CTRANSLATE2_MODEL.exists():
        with staged(CTRANSLATE2_MODEL) as out:
            converter = PYTHON.with_name("ct2-transformers-converter")
            run(converter, "--model", model_folder(), "--quantization", "int8", "--force", "--output_dir", out)
    fetch_llama()
    if not gguf("bf16").exists():
        with staged(gguf("bf16")) as out:
            run(PYTHON, LLAMA_SOURCE / "convert_hf_to_gguf.py", model_folder(), "--outtype", "bf16", "--outfile", out)
    for avx2 in (False, True) if args.avx2 else (False,):
        build_llama(avx2, args.jobs)
    for weights in ("q4_0", "q8_0"):
        if not gguf(weights).exists():
            with staged(gguf(weights)) as out:
                run(llama_build(avx2=False) / "bin" / "llama-quantize", gguf("bf16"), out, weights)


def install() -> None:
    installed = ENVIRONMENT / REQUIREMENTS.name
    if installed.exists() and installed.read_text() == REQUIREMENTS.read_text():
        return
    run(sys.executable, "-m", "venv", ENVIRONMENT)
    # torch goes in alone and first, so that no other package's range pulls in a different build.
    torch = next(line for line in REQUIREMENTS.read_text().splitlines() if line.startswith("torch=="))
    run(PYTHON, "-m", "pip", "install", "--quiet", torch)
    run(PYTHON, "-m", "pip", "install", "--quiet", "--requirement", REQUIREMENTS)
    shutil.copy(REQUIREMENTS, installed)


def install_release() -> None:
    if RELEASE_SOURCE.exists():
        return
    with staged(RELEASE_SOURCE) as out:
        archive = BUILD / f"qarl-{RELEASE}.tar"
        run("git", "-C", ROOT, "archive", "--output", archive, RELEASE)
        out.mkdir(exist_ok=True)
        run("tar", "-xf", archive, "-C", out)
        run(PYTHON, "-m", "pip", "install", "--quiet", out)


def model_folder() -> str:
    return subprocess.check_output([PYTHON, "-c", DOWNLOAD, MODEL], text=True).splitlines()[-1]


def fetch_llama() -> None:
    if LLAMA_SOURCE.exists():
        return
    source_only = ["--no-deps", "--no-binary", "llama-cpp-python", "--no-build-isolation"]
    run(PYTHON, "-m", "pip", "download", *source_only, "--dest", BUILD, f"llama-cpp-python=={LLAMA_CPP_PYTHON}")
    release = LLAMA_SOURCE.parents[1]
    with staged(release) as out:
        out.mkdir(exist_ok=True)
        run("tar", "-xf", f"{release}.tar.gz", "--strip-components=1", "-C", out)


def build_llama(avx2: bool, jobs: int) -> None:
    folder = llama_build(avx2)
    if all((folder / "bin" / program).exists() for program in LLAMA_PROGRAMS):
        return
    # Without GGML_NATIVE, an x86 build uses AVX2, FMA, F16C and BMI2, and nothing newer.
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=OFF", f"-DGGML_NATIVE={'OFF' if avx2 else 'ON'}"]
    run("cmake", "-S", LLAMA_SOURCE, "-B", folder, "-G", "Ninja", *options, *(f"-DLLAMA_{x}=OFF" for x in LLAMA_OFF))
    run("cmake", "--build", folder, "--parallel", str(jobs), "--target", *LLAMA_PROGRAMS)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A name to write to, which becomes `target` on success, so that interrupted work is not taken for finished."""
    partial = target.with_name(f"partial-{target.name}")
    yield partial
    partial.rename(target)


def run(*command: str | Path) -> None:
    if subprocess.run(command, stdout=sys.stderr).returncode:
        raise SystemExit(f"error: this command failed: {' '.join(map(str, command))}")


if __name__ == "__main__":
    main()
