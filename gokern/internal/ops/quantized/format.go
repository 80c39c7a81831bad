// Package quantized holds weights of 4 and 8 bits, and the linear layer that decodes them as it multiplies.
//
// A weight (..., n, k) is one array of bytes, (..., slabs, slabBytes). A slab is 64 rows: first its codes, with k padded
// to a multiple of 64, and then a record for each group of columns.
//
// Codes are unsigned: a signed one, and its zero point, is stored plus 2^(bits-1). They lie in pieces of 2048 bytes, each
// of 256/bits columns. A piece is [warp 0..3][lane 0..31][4 little-endian words], as tensor cores want their fragments.
// A word holds R = 16/bits pairs, and pair j has its codes at bits j*bits and 16 + j*bits. The lane's pair p = word*R + j
// is in row 16*warp + 2*(lane/4) + p%2, at column 8*(p/2) + 2*(lane%4) and the next.
//
// A record is the rows' scales and then their zero points, as [zeroKind] says. All padding is zero.
//
// Version 2 adds floating-point codes, whose bits lie in the same places, and which have no zero points. FP8 is e4m3 with
// float32 scales. MXFP4 is e2m1 in groups of 32, and its scales are e8m0: a byte s stands for 2^(s-127), and 255 for NaN.
//
// If the weight has an order, stored column j is its column order[j], and groups run along the stored columns.
//
// Exported programs hold this packing, so it is stored data: another layout needs another version, and has to read this one.
package quantized

import (
	"fmt"
	"slices"
	"strings"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

const (
	family = "quantized"

	latestVersion = 2

	slabRows    = 64
	stepColumns = 64 // k is padded to whole steps
	pieceBytes  = 2048
	mxGroup     = 32

	longestSide = 1 << 40 // keeps a slab's size from overflowing
)

// zeroKind says how a record holds zero points.
type zeroKind int64

const (
	noZeros     zeroKind = iota // it does not: they are all [format.middle] if the codes are signed, and else 0
	packedZeros                 // as many bits as a code, low nibble first
	wideZeros                   // int32
)

var zeroNames = []string{"none", "packed", "wide"}

// format is all that is known of a weight but its bytes, its batch and its order.
type format struct {
	n, k, bits, group int64 // group is from 1 to k, or 1 if k is 0
	signed            bool  // integers
	floating          bool  // the codes are e4m3 or e2m1
	zeros             zeroKind
	scales, dtype     tensor.DType // a weight's value is rounded to dtype
}

// parseFormat reads text such as "v1 14336 4096 uint4 128 packed bfloat16 bfloat16", which gives the layout's version, n,
// k, the codes, the group (0 for a whole row), the zero points, the scales' type and the weight's.
func parseFormat(arg ops.Arg) (f format, err error) {
	var version int
	var codes, zeros, scales, dtype string
	count, err := fmt.Sscanf(arg.Text, "v%d %d %d %s %d %s %s %s\n", &version, &f.n, &f.k, &codes, &f.group, &zeros, &scales, &dtype)
	if count > 0 && (version < 1 || version > latestVersion) {
		return f, fault.New(fault.Value, "format is %s, but must be from v1 to v%d; a later one needs a later gokern",
			arg.Spelled(), latestVersion)
	}
	kind := slices.Index([]string{"uint4", "int4", "uint8", "int8"}, codes)
	f.bits, f.signed = 4+4*ops.Bit(kind >= 2), kind%2 == 1
	scaleTypes, zeroKinds := tensor.Floats, zeroNames
	if version == 2 {
		kind = slices.Index([]string{"mxfp4", "fp8"}, codes)
		f.bits, f.signed, f.floating = 4+4*ops.Bit(kind == 1), false, true
		scaleTypes, zeroKinds = tensor.Types{floatingScales(f.bits)}, zeroNames[:packedZeros]
	}
	f.zeros, f.scales, f.dtype = zeroKind(slices.Index(zeroKinds, zeros)), scaleTypes.Named(scales), tensor.Floats.Named(dtype)
	if err != nil || kind < 0 || f.zeros < 0 || (f.isMXFP4() && f.group != mxGroup) || f.scales == tensor.Invalid || f.dtype == tensor.Invalid ||
		min(f.n, f.k, f.group) < 0 || max(f.n, f.k) > longestSide {
		return f, fault.New(fault.Value, "format is %s, but must be that of a QuantizedWeight", arg.Spelled())
	}
	f.group = groupWithin(f.group, f.k)
	return f, nil
}

func floatingScales(bits int64) tensor.DType {
	if bits == 4 {
		return tensor.Uint8
	}
	return tensor.Float32
}

func (f format) isFP8() bool   { return f.floating && f.bits == 8 }
func (f format) isMXFP4() bool { return f.floating && f.bits == 4 }

// name returns that of the codes, whatever their sign.
func (f format) name() string {
	switch {
	case f.isFP8():
		return "fp8"
	case f.isMXFP4():
		return "mxfp4"
	}
	return fmt.Sprint("int", f.bits)
}

// groupWithin returns the columns that a group of the given size has in a row of k. A size of 0 is the whole row.
func groupWithin(size, k int64) int64 {
	if size == 0 || size > k {
		return max(k, 1)
	}
	return size
}

func (f format) slabs() int64  { return ops.CeilDiv(f.n, slabRows) }
func (f format) groups() int64 { return ops.CeilDiv(f.k, f.group) }

func (f format) stepBytes() int64 { return slabRows * stepColumns * f.bits / 8 }
func (f format) codeBytes() int64 { return ops.CeilDiv(f.k, stepColumns) * f.stepBytes() }
func (f format) slabBytes() int64 { return f.codeBytes() + f.groups()*f.recordBytes() }

func (f format) recordBytes() int64 {
	zeroBits := [...]int64{noZeros: 0, packedZeros: f.bits, wideZeros: 32}
	return slabRows*f.scales.Size() + slabRows*zeroBits[f.zeros]/8
}

// middle returns what is added to a signed code to store it.
func (f format) middle() int64 { return 1 << (f.bits - 1) }

// product returns the type in which a code is multiplied by its scale.
func (f format) product() tensor.DType {
	if f.scales == tensor.Float64 {
		return f.scales
	}
	return f.dtype.Compute()
}

// weight is a checked weight. order is (k,), or has an Invalid type.
type weight struct {
	format
	packed, order ops.View
}

// weightParams are those that [readWeight] reads.
var weightParams = []ops.Param{{Name: "q", Types: tensor.Types{tensor.Uint8}}, orderParam, formatParam}

var (
	orderParam  = ops.Param{Name: "order", Types: tensor.Types{tensor.Int32}, Optional: true}
	formatParam = ops.Param{Name: "format", Role: ops.Word}
)

func readWeight(args []ops.Arg) (weight, error) {
	f, err := parseFormat(args[2])
	w := weight{f, args[0].View, args[1].View}
	switch {
	case err != nil:
	case w.packed.Rank() < 2 || rows(w.packed) != f.slabs() || columns(w.packed) != f.slabBytes():
		err = fault.New(fault.Value, "q is packed in shape %v, but its format needs (..., %d, %d)", w.packed.Shape, f.slabs(), f.slabBytes())
	case w.packed.Count() > 0 && columnStride(w.packed) != 1:
		err = errGaps
	case present(w.order) && !slices.Equal(w.order.Shape, tensor.Shape{f.k}):
		err = fault.New(fault.Value, "order has shape %v, but must have shape (%d,)", w.order.Shape, f.k)
	}
	return w, err
}

// ShapeOf checks the three arguments that stand for a weight, and returns its (..., n, k).
func ShapeOf(q, order, format ops.Arg) (tensor.Shape, error) {
	w, err := readWeight([]ops.Arg{q, order, format})
	if err != nil {
		return nil, err
	}
	return w.shape(), nil
}

// HalfFormat returns the format of each half of a weight's rows, if that is whole slabs, and otherwise "".
func HalfFormat(text string) string {
	f, err := parseFormat(ops.Arg{Kind: ops.Text, Text: text})
	if err != nil || f.n%(2*slabRows) != 0 {
		return ""
	}
	words := strings.Fields(text)
	words[1] = fmt.Sprint(f.n / 2)
	return strings.Join(words, " ")
}

var errGaps = fault.New(fault.Value, "q is packed with a strided last axis, but must be dense along it")

// checkAligned refuses bytes that kernels cannot load 16 at a time.
func (w weight) checkAligned() error {
	if w.packed.Count() == 0 {
		return nil
	}
	if columnStride(w.packed) != 1 {
		return errGaps
	}
	if w.packed.Phase != 0 || !w.packed.Without(w.packed.Rank()-1).StridesDivide(ops.Alignment) {
		return fault.New(fault.Value, "q is not aligned, but on a GPU its address and strides must be multiples of %d bytes",
			ops.Alignment)
	}
	return nil
}

// shape returns (..., n, k).
func (w weight) shape() tensor.Shape { return append(batch(w.packed), w.n, w.k) }

func present(v ops.View) bool       { return v.Type != tensor.Invalid }
func batch(v ops.View) tensor.Shape { return slices.Clone(v.Shape[:v.Rank()-2]) }
func rows(v ops.View) int64         { return v.Shape[v.Rank()-2] }
func columns(v ops.View) int64      { return v.Shape[v.Rank()-1] }
func columnStride(v ops.View) int64 { return v.Strides[v.Rank()-1] }

// must returns what a reader gives for arguments that have been checked.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
