"""Other vLLM releases, each as a folder to put first on PYTHONPATH beside the installed one."""

from scripts.releases.cpu import for_cpu
from scripts.releases.folders import ReleaseError
from scripts.releases.wheels import official

__all__ = ["ReleaseError", "for_cpu", "official"]
