"""A handler's partitions take turns, and each may have a concurrency and a rate of its own.

Whatever makes a delivery due makes it `ready`, and need know nothing of partitions. To *sort* it is to move it to the
state `partitioned`, where it waits behind its partition's *turn* at its level. A claim takes the turns that have
waited longest, and sends them to the back. A throttled turn is due only when its rate allows, so no claim reads it.

Turns change only under the handler's lock, and never in an application's transaction. A partition is stored as a
digest, since its value may be personal data.
"""
