"""Every example in the README, the manual and the help texts."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib

import click
import pytest
from kernel_cache.cli.main import COMMANDS, main

from kernel_cache import read_manifest

from support.samples import FIXTURES, KCACHE, REPOSITORY, make_pack, write_pair
from support.servers import KEY_ID, SECRET, minio_server, redis_server

PATHS = {str(path.relative_to(REPOSITORY / "docs")): path for path in sorted(REPOSITORY.glob("docs/**/*.md"))}
PATHS |= {path.name: path for path in REPOSITORY.glob("*.md")}
PAGES = {name: path.read_text() for name, path in PATHS.items()}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, language)])


@pytest.fixture
def run(tmp_path, opencl):
    """Run a program as from the root of a clone, with the package installed."""
    for folder in ("fixtures", "kernel_meta"):
        shutil.copytree(REPOSITORY / folder, tmp_path / folder)
    variables = os.environ | {"PATH": f"{os.path.dirname(KCACHE)}:{os.environ['PATH']}", "TRITON_HOME": str(tmp_path)}

    def run(*command):
        result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    return run


@pages_with("python")
def test_python_examples_run_in_order(page, run):
    run(sys.executable, "-W", "error", "-c", "\n".join(blocks(page, "python")))


@pages_with("sh")
def test_shell_examples_run_in_order(page, run):
    """But for `make` and `pip install`, which test_install.py and this very run stand for."""
    run("sh", "-ec", re.sub(r"(?m)^(make|pip install) .*", "", "\n".join(blocks(page, "sh"))))


@pages_with("toml")
def test_toml_examples_are_read(page, tmp_path):
    for text in blocks(page, "toml"):
        (tmp_path / "kernels.toml").write_text(text)
        assert read_manifest(tmp_path) if "kernel" in tomllib.loads(text) else tomllib.loads(text)


def check_parses(line):
    """The examples of `--help` name files of the reader's."""
    words = shlex.split(re.split(r" (?:&&|>|\|) ", line[line.index("kcache ") :])[0].removesuffix(')"'))[1:]
    words = words[2:] if words[0] == "--dir" else words
    context = click.Context(main)
    main.get_command(context, words[0]).make_context(words[0], words[1:], context)


def transcript(page):
    return "\n".join(line for text in blocks(page, "console") for line in re.findall(r"(?m)^\$ (.*)", text))


@pytest.mark.parametrize("page", [page for page in PAGES if transcript(page) and "--remote" not in transcript(page)])
def test_transcripts_run(page, run, tmp_path):
    shutil.copytree(FIXTURES / "cpu", tmp_path, dirs_exist_ok=True)
    program = "import runpy; runpy.run_path('fixtures/triton/kernels.py')['compile_kernel']('add')"
    (tmp_path / "serve.py").write_text(program)
    run("sh", "-ec", transcript(page))


def test_transcript_of_remotes_runs_against_servers_on_loopback(run, tmp_path, need, cache):
    cache.insert("attention", make_pack())
    (tmp_path / "serve.py").write_text("")
    with redis_server(need("redis-server"), tmp_path) as (port, _), minio_server(need("minio"), tmp_path) as endpoint:
        bucket = shlex.quote(f"s3://{KEY_ID}:{SECRET}@kernels/docs?endpoint={endpoint}")
        script = re.sub(r"export KCACHE_REMOTE=.*", "", transcript("sharing.md"))
        script = script.replace("cache.example", f"127.0.0.1:{port}").replace("s3://bucket/kernels", bucket)
        script = f"kcache push --remote {bucket}\n{script.replace('attention_3fa19c04', 'attention')}"
        run("env", f"KCACHE_DIR={cache.path}", f"KCACHE_REMOTE=redis://127.0.0.1:{port}", "sh", "-ec", script)


@pytest.mark.parametrize(("language", "file"), [("cmake", "CMakeLists.txt"), ("meson", "meson.build")])
def test_build_system_example_is_the_fixtures(language, file):
    (text,) = blocks("guides/cmake.md", language)
    assert all(line.partition("#")[0].strip() in (FIXTURES / language / file).read_text() for line in text.splitlines())


@pytest.mark.parametrize("command", [None, *COMMANDS])
def test_help_fits_80_columns_and_has_an_example_that_parses(kcache, command):
    text = kcache(*filter(None, [command, "--help"])).stdout
    assert max(map(len, text.splitlines())) <= 80
    assert command is None or COMMANDS[command][2] == text.splitlines()[2].strip()
    for line in re.search(r"(?s)  Examples?\b.*?:\n(.*?)\n\n", text)[1].splitlines():
        check_parses(line)


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = PATHS[name].parent / path if path else PATHS[name]
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert target.exists() and (not anchor or anchor in slugs), (name, path, anchor)


def test_chart_shows_the_table():
    draw = runpy.run_path(str(REPOSITORY / "benchmarks/chart.py"))["draw"]
    assert draw(PAGES["performance.md"]) == (REPOSITORY / "docs/performance.svg").read_text()


def test_tables_fit_80_columns_and_survive_head(kcache, tmp_path):
    kcache("build", REPOSITORY / "fixtures/cpu")
    for command in (["stats"], ["show", "softmax"], ["config"], ["ls", "--op", "softmax"]):
        assert all(len(line) <= 80 or str(tmp_path) in line for line in kcache(*command).stdout.splitlines())
    terminal, other_end = os.openpty()
    subprocess.run([KCACHE, "ls"], stdout=other_end, check=True)
    assert 0 < max(map(len, os.read(terminal, 1 << 16).decode().splitlines())) <= 80
    os.close(terminal), os.close(other_end)
    devices = subprocess.run([KCACHE, "devices"], capture_output=True, text=True, check=True).stdout
    assert max(map(len, devices.splitlines())) <= 80 and "\x1b" not in devices
    for number in range(700):
        write_pair("many", f"{'long_' * 20}{number}")
    piped = subprocess.run(f"{KCACHE} ls many | head -1", shell=True, capture_output=True, text=True)
    assert (piped.stdout.split()[0], piped.stderr) == ("NAME", "")
