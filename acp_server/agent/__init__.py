"""Run an agent and route its ACP messages. Host mode and the daemon share this package.

`AgentProcess` starts the agent under a supervisor process and, with `Confinement`, in a sandbox. `Bridge`
parses the lines between the client and the agent, and manages the agent's shutdown. `MessageRouter` forwards
most messages unchanged, serves file requests itself, and passes session and prompt requests to
`ClientRequestHandlers`. `RouterState` tracks the pending requests.
"""
