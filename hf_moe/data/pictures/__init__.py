"""The pictures in a data set's chats, from a row to the model's inputs.

`references` finds a row's pictures and their places in its messages. `opening` finds their files and checks them, and
`decoding` makes pixels of them. `vision` has the model's processor turn them into tokens and tensors, which `batches`
adds to a batch. A stored row holds its pictures' tokens and their paths or bytes, but never their pixels.
"""
