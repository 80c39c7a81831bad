package loss

import (
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/matmul"
)

// layer is a way to take a chunk of tokens through the output layer. It may leave each row of the logits' gradient short of a
// factor, which its other methods then supply.
type layer interface {
	holdsLogits() bool

	// forward finds the losses and the gradient of the logits.
	forward(r rows, x ops.View)

	// toInput carries out the product of that gradient and the weight.
	toInput(p matmul.Partial)

	// weighted returns x with its rows times their factors, and weights sets a column to the factors themselves.
	weighted(x ops.View) ops.View
	weights(to ops.View)
}

// logits is the layer that stores the logits, and passes over them once. It serves every call.
type logits struct {
	backEnd
	c call
}

func (l logits) holdsLogits() bool { return true }

func (l logits) forward(r rows, x ops.View) {
	args := []ops.Arg{x.AsArg(), l.c.weight.AsArg(), {}, {}, {}, {Kind: ops.Text, Text: "exact"}}
	if l.c.bias.Present() {
		args[2] = l.c.bias.AsArg()
	}
	l.linear(r.logits, args)
	l.rows(r)
}

func (l logits) toInput(p matmul.Partial)     { l.product(p) }
func (l logits) weighted(x ops.View) ops.View { return x }
func (l logits) weights(to ops.View)          { l.ones(to) }
