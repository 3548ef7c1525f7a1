"""An agent's sessions and turns, shared by the editor host, the HTTP daemon and `run`.

`SessionRegistry` validates a request's roots and maps each session id to a `Session`, which holds the
workspace, the user's approvals and the current `Turn`. A turn lasts from a prompt to its result. The history,
the sandbox and the network proxy each implement `SessionPlugin`, whose hooks run at session and turn
boundaries.

`SessionFiles` authorizes the agent's file requests and routes them to the disk, the editor's buffers or an
embedder's adapter. Denials accumulate in `NoticeQueue` and reach the user through a `Notifier` when the turn
ends.
"""
