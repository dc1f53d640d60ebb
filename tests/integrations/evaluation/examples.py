import re
import shutil

from tests.images import busybox, derived_image
from tests.machine import ROOT


def serving_image():
    return derived_image(busybox(), changes=['CMD ["httpd", "-f", "-p", "8000"]'])


def example_on(image, name, folder):
    """A copy of an example that starts from an image which this machine has, so that nothing is pulled."""
    shutil.copytree(ROOT / "examples" / name, folder)
    [file] = *folder.rglob("Dockerfile"), *folder.rglob("compose.yaml")
    text, replaced = re.subn(r"(?m)^(FROM| +image:) \S+", rf"\1 {image}", file.read_text())
    assert replaced == 1
    file.write_text(text)
    return folder
