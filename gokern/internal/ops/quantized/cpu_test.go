package quantized

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"gokern/gokern/internal/cpu/cputest"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// argumentsOf takes arrays, integers, text and nil.
func argumentsOf(given ...any) ([]ops.Arg, []ops.Pointer) {
	args, memory := make([]ops.Arg, len(given)), make([]ops.Pointer, len(given))
	for i, arg := range given {
		switch arg := arg.(type) {
		case cputest.Array:
			args[i], memory[i] = ops.View{Layout: arg.Layout, Buffer: i}.AsArg(), arg.Data
		case string:
			args[i] = ops.Arg{Kind: ops.Text, Text: arg}
		case int:
			args[i] = ops.Arg{Kind: ops.Int, Int: int64(arg)}
		}
	}
	return args, memory
}

// prepare returns a call on the CPU, and its results. All but packed ones have random layouts, unless rng is nil.
func prepare(t testing.TB, rng *rand.Rand, op *ops.Op, given ...any) (func() error, []cputest.Array) {
	t.Helper()
	args, memory := argumentsOf(given...)
	spec, err := op.Check(args)
	if err != nil {
		t.Fatal(err)
	}
	var results []cputest.Array
	var out []ops.View
	for _, layout := range spec.Results {
		if rng != nil && op != Pack && op != Quantize {
			layout = cputest.RandomLayout(rng, layout.Type, layout.Shape)
		}
		result := cputest.New(layout)
		results, out = append(results, result), append(out, ops.View{Layout: layout, Buffer: len(memory)})
		memory = append(memory, result.Data)
	}
	return func() error { return op.CPU(args, out)(ops.Memory{Buffers: memory}) }, results
}

// sample is one weight's parts, of small integers and halves.
type sample struct {
	format
	text                 string
	codes, scales, zeros cputest.Array
	order                any
	stored               []int64 // by the weight's column
}

func newSample(rng *rand.Rand, text string, shuffled bool) sample {
	f := must(parseFormat(ops.Arg{Kind: ops.Text, Text: text}))
	filled := func(t tensor.DType, width int64, draw func() float64) cputest.Array {
		a := cputest.New(cputest.RandomLayout(rng, t, tensor.Shape{f.n, width}))
		for index := range cputest.Indices(a.Shape) {
			a.Set(index, cputest.Float(draw()).To(t))
		}
		return a
	}
	code := func() float64 { return float64(rng.IntN(1 << f.bits)) }
	zero := [...]func() float64{
		noZeros: func() float64 { return float64(ops.Bit(f.signed) * f.middle()) }, packedZeros: code,
		wideZeros: func() float64 { return float64(rng.IntN(600) - 300) },
	}[f.zeros]
	s := sample{format: f, text: text, codes: filled(tensor.Uint8, f.k, code), zeros: filled(tensor.Int32, f.groups(), zero)}
	s.scales = filled(f.scales, f.groups(), func() float64 { return float64(1+rng.IntN(6)) / 2 })
	for column := range f.k {
		s.stored = append(s.stored, column)
	}
	if shuffled {
		order := cputest.New(cputest.RandomLayout(rng, tensor.Int32, tensor.Shape{f.k}))
		for stored, column := range rng.Perm(int(f.k)) {
			order.Set([]int64{int64(stored)}, cputest.Integer(tensor.Int32, int64(column)))
			s.stored[column] = int64(stored)
		}
		s.order = order
	}
	return s
}

func (s sample) value(row, column int64) cputest.Value {
	group := []int64{row, s.stored[column] / s.group}
	steps := s.codes.Get([]int64{row, column}).Int() - s.zeros.Get(group).Int()
	return cputest.Float(float64(steps) * s.scales.Get(group).Float()).To(s.dtype)
}

// bySpecification packs as the package's comment says, a code at a time.
func (s sample) bySpecification() []byte {
	packed, columnAt := make([]byte, s.slabs()*s.slabBytes()), make([]int64, s.k)
	for column, stored := range s.stored {
		columnAt[stored] = int64(column)
	}
	pairs := 16 / s.bits
	for at := range cputest.Indices(tensor.Shape{s.slabs(), s.codeBytes() / pieceBytes, 4, 32, 4, pairs, 2}) {
		slab, piece, warp, lane, word, j, second := at[0], at[1], at[2], at[3], at[4], at[5], at[6]
		p := word*pairs + j
		row, stored := 64*slab+16*warp+2*(lane/4)+p%2, piece*256/s.bits+8*(p/2)+2*(lane%4)+second
		if bit := 16*second + j*s.bits; row < s.n && stored < s.k {
			code := s.codes.Get([]int64{row, columnAt[stored]}).Int()
			packed[slab*s.slabBytes()+piece*2048+warp*512+lane*16+word*4+bit/8] |= byte(code << (bit % 8))
		}
	}
	for at := range cputest.Indices(s.scales.Shape) {
		row, size := at[0]%64, s.format.scales.Size()
		record := packed[at[0]/64*s.slabBytes()+s.codeBytes()+at[1]*s.recordBytes():]
		copy(record[row*size:], binary.LittleEndian.AppendUint64(nil, s.scales.Get(at).Bits)[:size])
		switch zeros, zero := record[64*size:], s.zeros.Get(at).Int(); s.format.zeros {
		case packedZeros:
			zeros[row*s.bits/8] |= byte(zero << (row * s.bits % 8))
		case wideZeros:
			binary.LittleEndian.PutUint32(zeros[4*row:], uint32(zero))
		}
	}
	return packed
}

func TestPackedBytesAreAsSpecifiedAndMeanTheirParts(t *testing.T) {
	rng := cputest.Rand()
	for i, text := range []string{
		"v1 64 64 uint4 32 packed float16 float16", "v1 67 130 uint4 128 packed bfloat16 bfloat16",
		"v1 3 70 int4 0 none float32 float16", "v1 65 97 uint8 7 packed float32 float64",
		"v1 2 33 int8 1 wide float64 bfloat16", "v1 1 1 uint8 9 none float16 float32", "v1 9 200 int4 24 wide bfloat16 float32",
	} {
		s := newSample(rng, text, i%2 == 1)
		run, results := prepare(t, rng, Pack, s.codes, s.scales, s.zeros, s.order, text)
		err, packed := run(), results[0]
		if err != nil || !bytes.Equal(unsafe.Slice((*byte)(packed.Data), packed.Count()), s.bySpecification()) {
			t.Fatalf("%s is packed otherwise: %v", text, err)
		}

		run, results = prepare(t, rng, Unpack, packed, s.order, text)
		err = run()
		for i, part := range []cputest.Array{s.codes, s.scales, s.zeros} {
			results[i].Check(t, err, part.Get)
		}

		run, results = prepare(t, rng, Dequantize, packed, s.order, text)
		values := results[0]
		values.Check(t, run(), func(at []int64) cputest.Value { return s.value(at[0], at[1]) })

		x := cputest.New(cputest.RandomLayout(rng, tensor.Float64, tensor.Shape{7, s.k}))
		for at := range cputest.Indices(x.Shape) {
			x.Set(at, cputest.Float(float64(rng.IntN(9)-4)))
		}
		run, results = prepare(t, rng, QuantizedLinear, x, packed, s.order, text, nil, nil, nil, nil)
		results[0].Check(t, run(), func(at []int64) cputest.Value {
			var sum float64
			for column := range s.k {
				sum += x.Get([]int64{at[0], column}).Float() * values.Get([]int64{at[1], column}).Float()
			}
			return cputest.Float(sum)
		})
	}
}

func TestAnOrderOutOfRangeStaysInsideTheArrays(t *testing.T) {
	const text = "v1 1 2 uint8 0 none float32 float32"
	run, results := prepare(t, nil, Pack, cputest.Of(tensor.Uint8, tensor.Shape{1, 2}, 3, 5),
		cputest.Of(tensor.Float32, tensor.Shape{1, 1}, 1), cputest.Of(tensor.Int32, tensor.Shape{1, 1}, 0), nil, text)
	if err := run(); err != nil {
		t.Fatal(err)
	}
	wild := cputest.Of(tensor.Int32, tensor.Shape{2}, 1<<30, -7)
	run, results = prepare(t, nil, Dequantize, results[0], wild, text)
	results[0].Check(t, run(), cputest.Of(tensor.Float32, tensor.Shape{1, 2}, 5, 3).Get)
}

func TestAWeightThatDoesNotFitItsFormatIsRefused(t *testing.T) {
	const text = "v1 3 64 uint4 32 packed float16 float16"
	packed := cputest.Dense(tensor.Uint8, 1, 2368)
	gapped := cputest.New(tensor.Layout{Type: tensor.Uint8, Shape: packed.Shape, Strides: []int64{0, 2}})
	for want, given := range map[string][]any{
		"needs a later gokern":  {packed, nil, "v3 and so on"},
		"that of a Quantized":   {packed, nil, text + " more"},
		`uint3 32`:              {packed, nil, strings.Replace(text, "uint4", "uint3", 1)},
		`v1 -3`:                 {packed, nil, strings.Replace(text, " 3", " -3", 1)},
		"format is None":        {packed, nil, nil},
		"needs (..., 1, 2368)":  {cputest.Dense(tensor.Uint8, 1, 2367), nil, text},
		"must be uint8":         {cputest.Dense(tensor.Int32, 1, 2368), nil, text},
		"must be dense":         {gapped, nil, text},
		"must be int32":         {packed, cputest.Dense(tensor.Int64, 64), text},
		"must have shape (64,)": {packed, cputest.Dense(tensor.Int32, 63), text},
	} {
		args, _ := argumentsOf(given...)
		if _, err := Dequantize.Check(args); err == nil || fault.KindOf(err) == fault.Internal || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	args, _ := argumentsOf(packed, nil, text)
	args[0].View = args[0].Moved(8)
	if err := Dequantize.GPU(nil, args, nil); err == nil || !strings.Contains(err.Error(), "not aligned") {
		t.Errorf("a misaligned weight on a GPU: %v", err)
	}
}

func TestBatchAxesThatShareTheWeightBecomeRows(t *testing.T) {
	x, scales := cputest.Dense(tensor.Int8, 2, 5, 4, 64), cputest.Dense(tensor.Float32, 2, 5, 2, 4)
	for _, c := range []struct{ weights, want tensor.Shape }{{nil, tensor.Shape{40, 3}}, {tensor.Shape{2, 1}, tensor.Shape{2, 20, 3}}} {
		packed := cputest.Dense(tensor.Uint8, append(c.weights, 1, 2368)...)
		args, _ := argumentsOf(x, packed, nil, "v1 3 64 uint4 32 packed float16 float16", nil, scales, nil, nil)
		j := must(readCall(args)).job(ops.View{Layout: must(QuantizedLinear.Check(args)).Results[0]})
		if !slices.Equal(j.out.Shape, c.want) || j.xRows != 2 || j.xGroup != 16 || rows(j.xScales) != j.m()/2 {
			t.Errorf("weights %v give %+v", c.weights, j)
		}
	}
}

func BenchmarkCPU(b *testing.B) {
	const text = "v1 4096 4096 uint4 128 packed bfloat16 bfloat16"
	rng, weight := cputest.Rand(), cputest.Dense(tensor.BFloat16, 4096, 4096)
	for i := range weight.Count() {
		*(*uint16)(unsafe.Add(weight.Data, 2*i)) = 0x3c00 + uint16(rng.Uint32()&0x83ff)
	}
	quantize, packed := prepare(b, nil, Quantize, weight, 4, 128, 0, 0)
	cputest.Benchmark(b, "quantize", quantize, weight)
	dequantize, _ := prepare(b, nil, Dequantize, packed[0], nil, text)
	cputest.Benchmark(b, "dequantize", dequantize, weight)
	for _, height := range []int64{1, 256} {
		x := weight
		x.Array = x.Slice(0, 0, height)
		run, _ := prepare(b, nil, QuantizedLinear, x, packed[0], nil, text, nil, nil, nil, nil)
		cputest.Benchmark(b, fmt.Sprint(height, " rows"), run, weight)
	}
}

// Every weight is 1. The longer row takes a worker that is not kept.
func TestCPULongSumsDoNotDrift(t *testing.T) {
	cputest.EachLongSums(t, func(s cputest.LongSums) {
		x := s.Terms(7, 1<<17, 3<<18)
		ones := cputest.Of(s.Type, tensor.Shape{1}, 1)
		ones.Layout = ones.BroadcastTo(tensor.Shape{1, x.Shape[1]})
		quantize, packed := prepare(s, nil, Quantize, ones, 4, nil, 0, 0)
		text := fmt.Sprintf("v1 1 %d uint4 %[1]d packed %v %[2]v", x.Shape[1], s.Type)
		dequantize, values := prepare(s, nil, Dequantize, packed[0], nil, text)
		multiply, out := prepare(s, nil, QuantizedLinear, x.Array, packed[0], nil, text, nil, nil, nil, nil)
		err := errors.Join(quantize(), dequantize(), multiply())
		s.Check(out[0], err, 4, 32, func(i []int64) float64 { return x.Sum(i[0]) * values[0].Get([]int64{0, 0}).Float() })
	})
}
