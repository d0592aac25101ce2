"""Turn a user's files, folders or Hub data sets into batches. Nothing here holds all of the training data in memory.

A run does this, with the functions of `prepare`:

    data = prepare(*open_sources(settings), tokenizer, settings, max_length, seed)
    data.counts        # rows, tokens and learned_tokens of the training rows; None for a stream
    data.fingerprint   # a string that changes when the records or their template do, not with a path or a date
    data.examples(3)   # the first rows as text, each stretch of learned tokens in ⟦ ⟧ or passed through `mark`
    collate = data.ready(model)  # it now stops at the end of its turn, and keeps packed examples apart
    Trainer(model, args, collate, data.train, data.held_out)

A report calls `sources.read_texts`. This module imports neither, since `hf-moe --help` reads `settings` and must not
wait for `datasets`.

The steps, in order: `sources` finds the splits, `files` reads their rows, `columns` makes each a record of `records`,
`chats` renders those that are chats, `tokens` labels them, `packing` lays them out in rows and `rows` stores these.
`formats` has the columns and the rows of each task, and `pictures` all that a vision-language model needs besides.
"""
