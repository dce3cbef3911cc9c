"""The statements of an erasure. They read rows out to be searched, so none of them is a search for a person."""
