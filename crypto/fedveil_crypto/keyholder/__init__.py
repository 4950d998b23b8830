"""The key holder: the only code that touches a CKKS secret key.

`service` takes each request, asks `policy` whether it is allowed, has `decryptor` decrypt it, and lets the
result out through `disclosure_log`. The secret key is in `decryptor` alone.

`verifying` is the other kind of key holder, which has a share of the key and trusts no server.
"""
