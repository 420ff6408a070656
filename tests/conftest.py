import os
import signal
import urllib.request

# Workers honour a proxy that this machine names, and the tests' media hosts are on loopback.
if proxies := urllib.request.getproxies_environment():
    os.environ["no_proxy"] = ",".join(filter(None, [proxies.get("no"), "localhost,127.0.0.1,127.0.0.0/8,::1"]))

# A shell makes its background jobs ignore SIGINT, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
