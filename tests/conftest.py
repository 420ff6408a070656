import os
import urllib.request

# Workers honour a proxy that this machine names, and the tests' media hosts are on loopback.
if proxies := urllib.request.getproxies_environment():
    os.environ["no_proxy"] = ",".join(filter(None, [proxies.get("no"), "localhost,127.0.0.1,127.0.0.0/8,::1"]))
