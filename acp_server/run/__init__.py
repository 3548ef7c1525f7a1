"""`acp-server run`: runs any command as one session, in a terminal or a pipeline.

`ShellJob` launches the command like an agent, sets up its standard streams and forwards signals. A terminal
is proxied through a pty, and a redirected file through a pipe. `run_in_turns` drives the session, and
`StderrNotifier` prints the notices after the command has exited.
"""
