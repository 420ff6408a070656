"""`make demo`: starts everything, asks about a picture, checks the workers, and stops."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pdserve.cli.up.children import PDSERVE
from pdserve.cli.up.command import is_ready
from pdserve.transport import net
from scripts import samples

QUESTION, COLOUR = "What colour is the circle?", "red"


def main() -> int:
    folder = Path(tempfile.mkdtemp(prefix="pdserve-demo-"))
    picture = folder / "circle.png"
    picture.write_bytes(samples.circle(COLOUR))
    http_port, grpc_port = net.free_port(), net.free_port()
    up = subprocess.Popen(
        [*PDSERVE, "up", f"--http-port={http_port}", f"--grpc-port={grpc_port}", f"--log-dir={folder}"]
    )
    try:
        while not is_ready("127.0.0.1", http_port):
            if up.poll() is not None:
                return 1
            time.sleep(0.5)
        time.sleep(0.5)  # Lets `up` finish printing.
        print(f'\n$ pdserve chat "{QUESTION}" --image {picture} --legs', flush=True)
        options = ["--legs", "--temperature=0", "--max-tokens=24", router := f"--router=127.0.0.1:{grpc_port}"]
        if failed := subprocess.run([*PDSERVE, "chat", QUESTION, f"--image={picture}", *options]).returncode:
            return failed
        print("\n$ pdserve check", flush=True)
        return subprocess.run([*PDSERVE, "check", router]).returncode
    except KeyboardInterrupt:
        return 130
    finally:
        up.terminate()
        up.wait()


if __name__ == "__main__":
    sys.exit(main())
