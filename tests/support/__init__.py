"""What the tests share: real acp-server processes, and the peers that talk to them."""
