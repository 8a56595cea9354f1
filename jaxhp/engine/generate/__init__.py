"""Generation: `sampling` draws a token, `decoder` is one device's loop, `generator` compiles it, `queue` feeds it."""
