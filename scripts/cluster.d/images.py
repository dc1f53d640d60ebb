"""Writes an image archive for containerd to standard output.

images.py pause NAME PROGRAM        the image that holds a pod's namespaces
images.py source NAME IMAGE_TAR     the product's image, with this checkout's package in place of the one that it has
images.py source NAME IMAGE_TAR PACKED_TAR      the same, under the top layer of what `sandbox image pack` made

The second holds only its own top layers, so it loads in a moment on a node that has the rest.
"""

import compileall
import hashlib
import io
import json
import platform
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = "opt/sandbox/lib/python3.11/site-packages/sandbox"
MEDIA_TYPE = "application/vnd.oci.image."


def add_file(archive: tarfile.TarFile, name: str, content: bytes, mode: int = 0o644) -> None:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = len(content), mode
    archive.addfile(entry, io.BytesIO(content))


def describe(kind: str, digest: str, size: int) -> dict:
    return {"mediaType": MEDIA_TYPE + kind, "digest": digest, "size": size}


def write_image(name: str, config: dict, lower_layers: list[dict], *top_layers: bytes) -> None:
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:

        def blob(kind: str, content: bytes) -> dict:
            digest = hashlib.sha256(content).hexdigest()
            add_file(archive, f"blobs/sha256/{digest}", content)
            return describe(kind, f"sha256:{digest}", len(content))

        layers = [*lower_layers, *(blob("layer.v1.tar", layer) for layer in top_layers)]
        config = config | {"history": [], "rootfs": {"type": "layers", "diff_ids": [each["digest"] for each in layers]}}
        manifest = {"schemaVersion": 2, "config": blob("config.v1+json", json.dumps(config).encode()), "layers": layers}
        named = blob("manifest.v1+json", json.dumps(manifest).encode())
        named["annotations"] = {"io.containerd.image.name": name}
        add_file(archive, "index.json", json.dumps({"schemaVersion": 2, "manifests": [named]}).encode())
        add_file(archive, "oci-layout", b'{"imageLayoutVersion": "1.0.0"}')


def pause(name: str, program: str) -> None:
    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as archive:
        add_file(archive, "pause", Path(program).read_bytes(), 0o755)
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    config = {"os": "linux", "architecture": architecture, "config": {"Entrypoint": ["/pause", "-P"], "User": "65535"}}
    write_image(name, config, [], layer.getvalue())


def top_layer(image: str) -> bytes:
    with tarfile.open(image) as saved:
        [manifest] = json.load(saved.extractfile("manifest.json"))
        return saved.extractfile(manifest["Layers"][-1]).read()


def source(name: str, image: str, *packed: str) -> None:
    with tarfile.open(image) as saved:
        [manifest] = json.load(saved.extractfile("manifest.json"))
        config = json.load(saved.extractfile(manifest["Config"]))
        sizes = [saved.extractfile(path).seek(0, io.SEEK_END) for path in manifest["Layers"]]
    lower_layers = [describe("layer.v1.tar", *each) for each in zip(config["rootfs"]["diff_ids"], sizes, strict=True)]

    def owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        return entry.replace(uid=0, gid=0, mode=entry.mode | (0o555 if entry.isdir() else 0o444), deep=False)

    compileall.compile_dir(ROOT / "sandbox", quiet=2)
    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w", format=tarfile.GNU_FORMAT) as archive:
        add_file(archive, f"{PACKAGE}/.wh..wh..opq", b"")  # This hides all that the lower layers have in the folder.
        for folder, place in {"sandbox": "", "policies": "/shipped/policies", "images": "/shipped/images"}.items():
            archive.add(ROOT / folder, PACKAGE + place, filter=owned_by_root)
    write_image(name, config, lower_layers, layer.getvalue(), *map(top_layer, packed))


if __name__ == "__main__":
    {"pause": pause, "source": source}[sys.argv[1]](*sys.argv[2:])
