"""A plug-in for vLLM's CPU platform, which VLLM_PLUGINS=tutti turns on.

vLLM imports this module in every process, on any platform, so it imports nothing itself. It is a
platform plug-in because a general one changes vLLM's choice of frontend just by being installed.
"""


def platform_plugin() -> str | None:
    """vLLM's entry point: the name of the platform's class, or None to leave vLLM as it is."""
    from vllm import envs
    from vllm.logger import init_logger
    from vllm.platforms import cpu_platform_plugin

    # Without the variable, vLLM calls every installed plug-in, and refuses two that answer.
    if "tutti" not in (envs.VLLM_PLUGINS or ()):
        return None
    if cpu_platform_plugin() is None:
        init_logger("vllm.tutti").warning_once(
            "The plug-in tutti is not used, because this build of vLLM is not for CPUs."
        )
        return None
    return "tutti.vllm._platform.TuttiPlatform"
