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
