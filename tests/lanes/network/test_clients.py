"""Package managers, with no settings of their own for a proxy."""

import hashlib
import io
import json
import shutil
import tarfile
import zipfile

import pytest

SITE = "allow: [{host: site.test}]"


def tarball(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return data.getvalue()


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def test_pip_installs_over_https(proxied_box, secure_web, workspace):
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("tiny.py", "VALUE = 7\n")
        archive.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("tiny-1.dist-info/RECORD", "")
    secure_web.pages["/tiny/"] = b'<!DOCTYPE html><a href="/tiny-1-py3-none-any.whl">tiny</a>'
    secure_web.pages["/tiny-1-py3-none-any.whl"] = wheel.getvalue()
    result = proxied_box(SITE).bash(
        f"REQUESTS_CA_BUNDLE=ca.crt pip install -t lib -i https://site.test:{secure_web.port}/ tiny"
    )
    assert result.status == "ok", result.output
    assert (workspace / "lib/tiny.py").read_text() == "VALUE = 7\n"


def test_pythons_own_client_finds_the_proxy(proxied_box, web):
    script = f"import urllib.request as u; print(u.urlopen('http://site.test:{web.port}/').read())"
    assert proxied_box(SITE).online(f'python3 -c "{script}"').stdout == "b'hello'\n"


@needs("npm")
def test_npm_installs(proxied_box, web, workspace):
    url, package = f"http://site.test:{web.port}", {"name": "tiny", "version": "1.0.0"}
    versions = {"1.0.0": package | {"dist": {"tarball": f"{url}/tiny.tgz"}}}
    web.pages["/tiny"] = json.dumps({"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": versions}).encode()
    web.pages["/tiny.tgz"] = tarball({"package/package.json": json.dumps(package)})
    (workspace / "package.json").write_text("{}")
    result = proxied_box(SITE).bash(f"npm install --no-audit --registry {url} tiny")
    assert (workspace / "node_modules/tiny/package.json").exists(), result.output


@needs("npm")
def test_npm_gives_up_at_once_when_offline_and_the_result_says_why(proxied_box):
    result = proxied_box().bash("npx --registry http://site.test tiny", timeout=30)
    assert (result.status, result.lane) == ("error", "preview")
    assert "The network was off" in result.output


@needs("cargo")
def test_cargo_fetches(proxied_box, web, workspace):
    url, manifest = f"http://site.test:{web.port}", '[package]\nname = "{}"\nversion = "1.0.0"\n'
    crate = tarball({"tiny-1.0.0/Cargo.toml": manifest.format("tiny"), "tiny-1.0.0/src/lib.rs": ""})
    entry = {"name": "tiny", "vers": "1.0.0", "deps": [], "features": {}, "cksum": hashlib.sha256(crate).hexdigest()}
    web.pages["/config.json"] = json.dumps({"dl": url}).encode()
    web.pages |= {"/ti/ny/tiny": json.dumps(entry).encode(), "/tiny/1.0.0/download": crate}
    wanted = '[lib]\npath = "lib.rs"\n[dependencies]\ntiny = {version = "1", registry = "own"}\n'
    (workspace / "Cargo.toml").write_text(manifest.format("app") + wanted)
    result = proxied_box(SITE).bash(f"CARGO_REGISTRIES_OWN_INDEX=sparse+{url}/ cargo fetch")
    assert (result.status, web.seen[-1].path) == ("ok", "/tiny/1.0.0/download"), result.output
