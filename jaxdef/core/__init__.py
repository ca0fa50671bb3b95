"""The types that every other package builds on. To learn the library, read these first:

    defense     what is attacked: a pure function from images to a `Verdict`
    threats     how far an attacker may move an image; also `sparse_threats` and `masked`
    goals       what counts as a success
    attack      the two kinds of attack, each a state machine for one image
    pytree      the frozen dataclass that all of those are

Beside them are the rules that hold everywhere (`images`, `eight_bit`, `jpeg`, `precision`,
`secrecy`, `metrics`) and the ways to report a problem (`errors`, `diagnostic`). The packages
`runtime` and `output` hold what deals with the machine, and with files and the terminal.
"""
