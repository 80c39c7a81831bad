package user

import (
	"bytes"
	"cmp"
	"debug/elf"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"gokern/gokern/internal/device"
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/sim"
	"gokern/gokern/internal/tensor"
)

// Request is what a simulated launch takes besides its arguments, as [sim.Options] has it.
type Request struct {
	Counts bool    `json:"counts"`
	Blocks []int64 `json:"blocks"`
	Limit  int64   `json:"limit"`
}

// Simulated reports whether the kernel's launches are a [Launch.Simulation].
func (k *Loaded) Simulated() bool { return k.gpu.Simulated }

// loadSimulated takes the registers from the cubin, so that the limits on a launch are those of the real GPU.
func (k *Kernel) loadSimulated(gpu *device.GPU) *Loaded {
	function, err := gpu.Function([]byte(k.ptx), k.symbol, k.file)
	function.Registers = registersOf(k.cubin, k.symbol)
	for function.MaxThreads > 32 && driver.Simulated(gpu.Ordinal).Resident(function.MaxThreads, 0, function.Registers) == 0 {
		function.MaxThreads = (function.MaxThreads - 1) &^ 31
	}
	return &Loaded{Kernel: k, Function: function, gpu: gpu, refusal: err}
}

// registersOf reads a kernel's EIATTR_REGCOUNT, or returns zero.
func registersOf(cubin []byte, symbol string) int64 {
	const sized, registerCount = 4, 0x2f
	file, err := elf.NewFile(bytes.NewReader(cubin))
	if err != nil || file.Section(".nv.info") == nil {
		return 0
	}
	symbols, _ := file.Symbols()
	index := 1 + slices.IndexFunc(symbols, func(s elf.Symbol) bool { return s.Name == symbol })
	for rest, _ := file.Section(".nv.info").Data(); len(rest) >= 12; {
		size := 4
		if rest[0] == sized {
			size += int(binary.LittleEndian.Uint16(rest[2:]))
		}
		if rest[1] == registerCount && int(binary.LittleEndian.Uint32(rest[4:])) == index {
			return int64(binary.LittleEndian.Uint32(rest[8:]))
		}
		rest = rest[min(size, len(rest)):]
	}
	return 0
}

var (
	bracketed = regexp.MustCompile(`<[^<>]*>|\[[^][]*\]|=[^,]*`)
	lastWord  = regexp.MustCompile(`[\w>][\s*&]+([A-Za-z_]\w*)\s*$`)
)

// parameterNames reads a kernel's from its source, for messages. It returns nil for any declaration that is not plain.
func parameterNames(source, kernel string) (names []string) {
	kernel, _, _ = strings.Cut(kernel, "<")
	kernel = strings.TrimSpace(kernel[strings.LastIndex(kernel, ":")+1:])
	definition := regexp.MustCompile(`__global__[^;{}()]*\b` + regexp.QuoteMeta(kernel) + `\s*\(([^()]*)\)\s*\{`)
	matches := definition.FindAllStringSubmatch(noise.ReplaceAllString(source, " "), -1)
	if len(matches) != 1 {
		return nil
	}
	for declaration := range strings.SplitSeq(bracketed.ReplaceAllString(matches[0][1], " "), ",") {
		name := lastWord.FindStringSubmatch(declaration)
		if name == nil {
			return nil
		}
		names = append(names, name[1])
	}
	return names
}

func (l *Launch) noteArray(v *Value) {
	name, k := fmt.Sprintf("args[%d]", l.count), l.kernel
	if len(k.names) == len(k.Params) {
		name = fmt.Sprintf("%s (%s)", k.names[l.count], name)
	}
	size := uint64(v.Type.Size())
	l.arrays = append(l.arrays, sim.Array{Name: name, Address: uint64(uintptr(v.Data)), Bytes: uint64(v.Count()) * size, ItemSize: size})
}

// Simulation returns the work of a launch on a simulated GPU, which borrows nothing and answers the findings.
func (l *Launch) Simulation(g driver.Geometry, request string, check func()) (func() (any, error), error) {
	k := l.kernel
	var r Request
	if err := cmp.Or(l.err, k.refusal, k.check(&g), json.Unmarshal([]byte(request), &r)); err != nil {
		return nil, err
	}
	g.Cooperative, g.Cluster = k.cooperative, k.cluster
	options := sim.Options{Arrays: l.arrays, Limit: r.Limit, Check: check, Counts: r.Counts, Blocks: r.Blocks}
	options.Indirect = slices.ContainsFunc(k.Params, func(p Param) bool { return p.indirect || p.Type == tensor.Invalid && p.Size >= 8 })
	params := slices.Clone(l.space.Params())
	return func() (any, error) { return k.Simulate(&g, params, k.starts, options) }, nil
}
