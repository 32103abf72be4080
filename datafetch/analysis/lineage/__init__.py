"""Follow each field of each sample through the steps that made it.

`traces` regroups a capture's records by batch and by sample. `tracer` turns one sample's records into a chain of
`FieldVersion`s for each field, `statements` refines that chain with the user's own code, and `kinds` asks
`values.fields.roles` what those fields are.
"""
