"""The project installs from a wheel and from a git URL, and then runs away from its checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compiling import as_for_users

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def output_of(*command, cwd):
    environment = {name: value for name, value in as_for_users().items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The tracked files as they are now, committed to a repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in output_of("git", "ls-files", cwd=ROOT).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Snapshot"]):
        output_of("git", *command, cwd=folder)
    return folder


def check_installation(requirement, cwd):
    output_of(sys.executable, "-m", "venv", "--without-pip", "environment", cwd=cwd)
    programs = cwd / "environment" / "bin"
    output_of(sys.executable, "-m", "uv", "pip", "install", "--python", programs / "python", requirement, cwd=cwd)
    location = output_of(programs / "python", "-c", "import jgdn; print(jgdn.__path__[0])", cwd=cwd)
    package = Path(location.strip())
    assert package.is_relative_to(programs.parent)
    assert all((package.parent / file.relative_to(ROOT)).is_file() for file in (ROOT / "serve" / "page").glob("*.*"))
    assert (package / "py.typed").is_file() and (package.parent / "serve" / "py.typed").is_file()
    assert "--api-key" in output_of(programs / "jgdn-serve", "--help", cwd=cwd)
    assert "destination" in output_of(programs / "jgdn-convert", "--help", cwd=cwd)
    reply = output_of(programs / "jgdn", "--chat", "Return the length of a list.", "--max-tokens", "48", cwd=cwd)
    assert "</think>" in reply


def test_a_wheel_runs_on_its_declared_dependencies_alone(repository, tmp_path):
    output_of(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=tmp_path)
    (wheel,) = tmp_path.glob("jgdn-*.whl")
    check_installation(wheel, tmp_path)


def test_a_git_url_runs(repository, tmp_path):
    check_installation(f"git+{repository.as_uri()}", tmp_path)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the extras install on this Python")
@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_a_gpu_extra_says_that_it_needs_a_newer_python(repository, extra):
    command = [sys.executable, "-m", "pip", "install", "--dry-run", f"{repository}[{extra}]"]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode != 0
    assert "the.cuda.extras.need.python.3.12.or.newer" in result.stdout.partition("ERROR")[2]
