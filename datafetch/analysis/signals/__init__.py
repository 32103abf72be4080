"""Measurements that several rules read. A signal measures and never judges.

A function here is about one field version, and caches what is dear to compute. A class gathers figures over many
samples: a rule gets the shared instance from `CheckContext.signal`, and hands it each batch, which it measures once.
"""
