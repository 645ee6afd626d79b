#: Ray gives up on a process that is slow to start or to answer, and ends workers when others have filled the memory.
PATIENT = {
    "RAY_worker_register_timeout_seconds": "3600",
    "RAY_agent_register_timeout_ms": "3600000",
    "RAY_health_check_timeout_ms": "3600000",
    "RAY_gcs_server_request_timeout_seconds": "3600",
    "RAY_memory_monitor_refresh_ms": "0",
}
