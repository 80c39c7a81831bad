package elementwise

import "gokern/gokern/internal/ops"

// Copy adds a launch that converts an array to another's type and layout.
func Copy(b *ops.Builder, to, from ops.View) {
	Map{Name: "astype", Formula: "Identity", Compute: to.Type}.Plan(b, to, from.AsArg())
}

// Zero adds a launch that clears an array, which may be complex.
func Zero(b *ops.Builder, v ops.View) {
	Map{Name: "zero", Formula: "Identity", Compute: v.Type.Part()}.Plan(b, v.With(v.Parts()), ops.Constant(0))
}

// Widen adds a launch that sets the parts of a complex array to a real one times a number, and to zero.
func Widen(b *ops.Builder, re, im, from ops.View, scale float64) {
	Map{Name: "widen", Formula: "Widen", Compute: re.Type}.planPair(b, re, im, []ops.Arg{from.AsArg(), ops.Constant(scale)})
}
