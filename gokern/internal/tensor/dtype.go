// Package tensor describes arrays: element types, shapes, strides, broadcasting and overlap.
// It never touches their memory.
package tensor

import (
	"cmp"
	"slices"
	"strings"
)

// DType is an element type. To add one, give it a constant and a row in the table of traits, and run tools/generate.py,
// which writes that table for C and Python.
type DType uint8

// The element types. kernels/user/signature.cuh has the same numbers, so a new one goes last.
const (
	Invalid DType = iota
	Uint8
	Int32
	Int64
	Float16
	BFloat16
	Float32
	Float64
	Bool
	Int8
	Int16
	Uint16
	Uint32
	Uint64
	Complex64
	Complex128
	Float8E4M3
	Float8E5M2
)

// Category is a kind of type, by NumPy's letter for it.
type Category string

// The categories.
const (
	Boolean  Category = "b"
	Unsigned Category = "u"
	Signed   Category = "i"
	Floating Category = "f"
	Complex  Category = "c"
)

// Traits is what is known of a type.
type Traits struct {
	Name     string   `json:"name"` // as NumPy and torch spell it
	Short    string   `json:"-"`    // in kernel source
	Size     int64    `json:"size"`
	Category Category `json:"category"`
	DLPack   uint8    `json:"dlpack"` // its DLDataTypeCode

	// Rank orders the types that operations compute with, for promotion. It is zero for the rest, which are stored,
	// copied, passed to users' kernels, and taken by the parameters that list them.
	Rank int `json:"rank"`

	compute DType // in which arithmetic on it is done, if that is another
	part    DType // of a complex type
}

var traits = [...]Traits{
	Invalid:    {Name: "invalid", Short: "invalid", Size: 1},
	Uint8:      {Name: "uint8", Short: "u8", Size: 1, Category: Unsigned, DLPack: 1, Rank: 1},
	Int32:      {Name: "int32", Short: "i32", Size: 4, Category: Signed, DLPack: 0, Rank: 2},
	Int64:      {Name: "int64", Short: "i64", Size: 8, Category: Signed, DLPack: 0, Rank: 3},
	Float16:    {Name: "float16", Short: "f16", Size: 2, Category: Floating, DLPack: 2, Rank: 4, compute: Float32},
	BFloat16:   {Name: "bfloat16", Short: "bf16", Size: 2, Category: Floating, DLPack: 4, Rank: 5, compute: Float32},
	Float32:    {Name: "float32", Short: "f32", Size: 4, Category: Floating, DLPack: 2, Rank: 6},
	Float64:    {Name: "float64", Short: "f64", Size: 8, Category: Floating, DLPack: 2, Rank: 7},
	Bool:       {Name: "bool", Short: "b8", Size: 1, Category: Boolean, DLPack: 6},
	Int8:       {Name: "int8", Short: "i8", Size: 1, Category: Signed, DLPack: 0},
	Int16:      {Name: "int16", Size: 2, Category: Signed, DLPack: 0},
	Uint16:     {Name: "uint16", Size: 2, Category: Unsigned, DLPack: 1},
	Uint32:     {Name: "uint32", Size: 4, Category: Unsigned, DLPack: 1},
	Uint64:     {Name: "uint64", Size: 8, Category: Unsigned, DLPack: 1},
	Complex64:  {Name: "complex64", Size: 8, Category: Complex, DLPack: 5, part: Float32},
	Complex128: {Name: "complex128", Size: 16, Category: Complex, DLPack: 5, part: Float64},
	Float8E4M3: {Name: "float8_e4m3fn", Short: "e4m3", Size: 1, Category: Floating, DLPack: 10},
	Float8E5M2: {Name: "float8_e5m2", Short: "e5m2", Size: 1, Category: Floating, DLPack: 12},
}

// Table returns the traits of every type, by its number.
func Table() []Traits { return slices.Clone(traits[:]) }

// Types is a set of types.
type Types []DType

// The types that operations compute with, and the floats and integers among them.
var (
	DTypes   = where(DType.Computed)
	Floats   = where(func(t DType) bool { return t.Computed() && t.IsFloat() })
	Integers = where(func(t DType) bool { return t.Computed() && !t.IsFloat() })
)

// Float8s are the two FP8 types.
var Float8s = where(DType.IsFloat8)

func where(wanted func(DType) bool) (types Types) {
	for t := range DType(len(traits)) {
		if wanted(t) {
			types = append(types, t)
		}
	}
	return slices.Clip(types)
}

// And returns the set with more types.
func (s Types) And(more ...DType) Types {
	return where(func(t DType) bool { return s.Has(t) || slices.Contains(more, t) })
}

// Has reports whether the set has all the given types.
func (s Types) Has(types ...DType) bool {
	return !slices.ContainsFunc(types, func(t DType) bool { return !slices.Contains(s, t) })
}

// Named returns the set's type of that name, or Invalid.
func (s Types) Named(name string) DType {
	if i := slices.IndexFunc(s, func(t DType) bool { return t.String() == name }); i >= 0 {
		return s[i]
	}
	return Invalid
}

// String lists the names.
func (s Types) String() string {
	names := make([]string, len(s))
	for i, t := range s {
		names[i] = t.String()
	}
	return strings.Join(names, ", ")
}

// String returns the name that NumPy and torch use.
func (t DType) String() string { return traits[t].Name }

// MarshalText gives the name.
func (t DType) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

// Short returns the type's name in kernel source, such as "bf16".
func (t DType) Short() string { return traits[t].Short }

// Size returns the bytes in one element.
func (t DType) Size() int64 { return traits[t].Size }

// Computed reports whether t is one of [DTypes].
func (t DType) Computed() bool { return traits[t].Rank > 0 }

// IsFloat reports whether t is a floating-point type.
func (t DType) IsFloat() bool { return traits[t].Category == Floating }

// IsFloat8 reports whether t is e4m3 or e5m2.
func (t DType) IsFloat8() bool { return t == Float8E4M3 || t == Float8E5M2 }

// IsComplex reports whether t is a complex type.
func (t DType) IsComplex() bool { return traits[t].Category == Complex }

// Compute returns the type in which arithmetic on t is done: float32 for the narrower floats, else t.
func (t DType) Compute() DType { return cmp.Or(traits[t].compute, t) }

// Part returns the type of a complex type's two parts, and any other type as it is.
func (t DType) Part() DType { return cmp.Or(traits[t].part, t) }

// Promote returns the type that torch gives to a mix of a and b. Invalid stands for no operand.
func Promote(a, b DType) DType {
	if a != b && a.IsFloat() && b.IsFloat() && a.Size() == b.Size() { // neither holds the other
		return a.Compute()
	}
	if traits[a].Rank < traits[b].Rank {
		return b
	}
	return a
}

// PromoteWeak is [Promote] where weak counts only if it is of a higher category than strong, as a
// scalar or a 0-d array does beside an array with axes.
func PromoteWeak(strong, weak DType) DType {
	if strong == Invalid || (weak.IsFloat() && !strong.IsFloat()) {
		return weak
	}
	return strong
}
