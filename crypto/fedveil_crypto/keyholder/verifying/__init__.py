"""A key holder with one share of the key, which opens only what it has recomputed from signed uploads.

`service` takes each request and asks `policy`. `key_making` runs this holder's part in making a key, and
`key_share` is the one place where its secret is used. docs/security/threshold.md is the specification.
"""
