"""A server that breaks the protocol, played against real key holders through their real calls.

`joint_key` has the parties and what such a server can send to verifying holders, and `cheats` its attacks.
`default_holder` plays the first two of them against the default key holder.
"""
