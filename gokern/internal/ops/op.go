// Package ops is the vocabulary in which an operation is written: its declaration, its checks, its variants and the
// launches that it plans. Each family of operations is a package below this one. Nothing here touches memory or a GPU.
package ops

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/tensor"
)

// Op declares an operation, for [Register]. Its checks follow from the declaration, and tools/generate.py derives its torch
// operator, its shape rule for tracing, its export from the Python package and its rows in the manual.
//
// GPU and CPU see only what is particular to it. The arrays that reach them are native and element-aligned. There is work to
// do (see [Spec.Idle]). out has a view for each of Results, which is not [View.Present] for one that the call lacks. Nothing
// that they write overlaps anything else, except as InPlace allows.
type Op struct {
	Name    string   `json:"name"`
	Family  string   `json:"family"` // its folder, here and in kernels/, and its file in the Python package's _ops folders
	Params  []Param  `json:"params"`
	Results []Result `json:"results"`

	// Shapes is the signature that relates the shapes of the array parameters and the results, such as
	// "a[...,m?,k] b[...,k,n?] -> [...,m?,n?]". signature.go has the grammar. Without one, Refine must lay out the results,
	// and the family's file in python/gokern/torch/_ops must do the same over symbolic sizes.
	Shapes string `json:"shapes,omitempty"`

	// Mismatches words the refusals of Shapes better than the signature itself can, by the term that is at fault, or by
	// "rank" for a wrong number of axes. Each follows the required arrays' shapes and a "but".
	Mismatches map[string]string `json:"-"`

	// Refine checks what the declaration cannot state, once all else holds, and completes the Spec.
	Refine func(args []Arg, spec *Spec) error `json:"-"`

	// Autocast lists the parameters that torch's autocast casts. It casts none if the first is an array of integers.
	Autocast []string `json:"autocast,omitempty"`

	// Tokens lists the arrays whose last axis but one changes with a prompt's length. The kernels for other lengths can then be
	// compiled ahead.
	Tokens []string `json:"-"`

	// InPlace says that a result may be, element for element, the memory of an input.
	InPlace bool `json:"-"`

	// Internal marks a backward pass or other part of a public function. It is not listed, and runs where its arrays are.
	Internal bool `json:"internal,omitempty"`

	Variants []Variant `json:"variants,omitempty"` // from the plainest on, without the default

	// Library is the variant that the default is on a GPU, if that is one of NVIDIA's libraries and not our kernel.
	Library Variant `json:"library,omitempty"`

	// GPU plans the launches of b.Variant. It is nil for an Internal operation that only the CPU has.
	GPU func(b *Builder, args []Arg, out []View) error `json:"-"`

	// Serves is set for an Internal operation that only fuses others, and only on some GPUs. It reports whether a call with checked
	// arguments can run into new results, and gains by it. If not, the caller uses the others.
	Serves func(gpu *driver.Properties, args []Arg, spec Spec) bool `json:"-"`

	// CPU returns the work of the CPU back end. It is nil where the work is CUDA source of the user's, and where Serves is set.
	CPU func(args []Arg, out []View) Task `json:"-"`

	// Samples adds calls that between them reach each of its kernel designs and variants. The tests compile those kernels and
	// fuzz the planner from them, and tools/fingerprint.py hashes their plans. Package samples has the arguments.
	Samples func(add func(args ...Arg)) `json:"-"`

	signature signature
	mutated   uint64 // a bit for each parameter
}

// Mutated has a bit for each parameter that the operation writes.
func (op *Op) Mutated() uint64 { return op.mutated }

// Role says what a parameter accepts.
type Role uint8

// The roles, with their types in torch's schemas.
const (
	Tensor  Role = iota // an array
	Operand             // an array or a number
	Scalar              // a number, which is read only when the plan runs

	// The rest are settings, whose values are part of a plan.

	Integer // int
	Size    // SymInt: an integer that may follow from a tensor's size under torch.compile
	Axis    // int: an axis of the first array, counted from the end if negative
	Axes    // int[]: an Axis, several as text such as "0,-1", or None for all
	Flag    // int: 0 or 1
	Word    // str: one of Choices. If there are none, it is any setting, for Refine to check.
	DType   // str: the name of one of Types
)

// IsSetting reports whether a plan depends on the argument's value.
func (r Role) IsSetting() bool { return r >= Integer }

// MarshalText gives the name by which Python knows the role.
func (r Role) MarshalText() ([]byte, error) {
	return []byte([]string{"tensor", "operand", "scalar", "integer", "size", "axis", "axes", "flag", "word", "dtype"}[r]), nil
}

// Param is a positional parameter.
type Param struct {
	Name     string `json:"name"`
	Role     Role   `json:"role"`
	Optional bool   `json:"optional,omitempty"` // it may be None

	// Types lists an array's types, or those that a DType names. It is [tensor.DTypes] by default, unless Like is set.
	Types tensor.Types `json:"types,omitempty"`

	// Like names an earlier array whose type this one has, unless it has one of Types. With Wider, it may also have the type
	// that the other is computed in.
	Like  string `json:"like,omitempty"`
	Wider bool   `json:"-"`

	Choices []string `json:"choices,omitempty"` // of a Word

	// Mutated says that the operation writes the array in place. It is left alone, and so gives no work to do, if one of the
	// arrays in UnchangedIfEmpty has no elements.
	Mutated          bool     `json:"mutated,omitempty"`
	UnchangedIfEmpty []string `json:"-"`

	// Apart says that no result may take this argument's place, even in an operation that is InPlace.
	Apart bool `json:"-"`

	// Default is for a parameter that was added after the operation's release: its value, as torch's schemas spell it, in the
	// exported programs that lack it.
	Default string `json:"default,omitempty"`

	// Shown is its name in errors, if users pass it under another. Wanted is what they say that a setting, or an array's type,
	// must be, if the declaration would word that badly.
	Shown  string `json:"shown,omitempty"`
	Wanted string `json:"-"`
}

// Result is a new array that an operation gives. Like, Promoted or Type says its type, unless the operation has no Shapes.
type Result struct {
	Name string `json:"name"`

	// If makes it optional. It names a Flag that must be set, or an array that must be given.
	If string `json:"when,omitempty"`

	Like     string       `json:"like,omitempty"`     // an array whose type it has, or a DType that names it
	Promoted bool         `json:"promoted,omitempty"` // it has the type that torch gives to a mix of all arrays and Operands
	Type     tensor.DType `json:"type,omitempty"`

	// Becomes then replaces some types by others, as a sum of integers is int64.
	Becomes map[tensor.DType]tensor.DType `json:"becomes,omitempty"`

	// Types lists all that it may have, if not all that the parameters allow. A call that promotes to another is refused.
	Types tensor.Types `json:"types,omitempty"`

	// Order names the arrays whose order of axes in memory it takes, as [tensor.Order] does. It is row-major without any.
	// Their axes go with its last ones, or its own with their first if it has fewer.
	Order []string `json:"order,omitempty"`

	// ZeroIfEmpty names arrays over whose elements it is a sum. If one has none it is cleared, and gives no work to do.
	ZeroIfEmpty []string `json:"-"`
}

// SummedAsInt64 is the [Result.Becomes] of sums, as torch has them.
var SummedAsInt64 = map[tensor.DType]tensor.DType{tensor.Bool: tensor.Int64, tensor.Uint8: tensor.Int64, tensor.Int32: tensor.Int64}

// Spec is what an operation's arguments imply, on any device.
type Spec struct {
	Results []tensor.Layout // of those that the call has: dense, as new results are allocated
	Flops   int64
	Bytes   int64  // the least traffic possible. By default, each array's size.
	Split   *Split // nil if host arrays must go through a GPU whole

	// Zeros lists the Results that are only to be cleared. Idle says that nothing else is to be written: every other result
	// is empty, and every mutated array is empty or unchanged. [Op.Check] sets both.
	Zeros []int
	Idle  bool
}
