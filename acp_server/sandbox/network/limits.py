"""The network gateway's limits, which docs/sandbox.md documents."""

MAX_HEAD_BYTES = 64 * 1024
MAX_CONNECTIONS = 400
MAX_PENDING_CONNECTIONS = 200  # awaiting approval. The rest are for allowed hosts, such as the model's
MAX_LOOKUPS = 32  # concurrent DNS lookups
MAX_NAMES = 10_000  # names with a synthetic address
MAX_APPROVALS_PER_TURN = 20
MAX_HOSTS_PER_TURN = 1000  # recorded destinations. The limit is doubled for those that were reached

HEAD_TIMEOUT_SECONDS = 30.0
CONNECT_TIMEOUT_SECONDS = 30.0
HANDSHAKE_TIMEOUT_SECONDS = 2.0  # after a SYN is released. The client may have exited while it was held
HALF_CLOSED_TIMEOUT_SECONDS = 1.0  # idle time before a half-closed connection is evictable at the limit
IDLE_TIMEOUT_SECONDS = 3600.0  # a model may send nothing for many minutes while it reasons
STARTUP_PERIOD_SECONDS = 2.0  # from the first connection. Too short for a model to have initiated another
