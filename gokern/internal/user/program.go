// Package user compiles and launches the kernels that users write, and checks each launch against the
// kernel's real signature.
package user

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/jit"
)

// Program is a compiled unit, with the kernels that were asked for.
type Program struct {
	jit.Binary
	Kernels []*Kernel
}

// probe comes last, so that the user's lines keep their numbers and nothing of ours precedes them.
const probe = "\n#include \"user/signature.cuh\"\n"

// Compile builds a unit and finds the named kernels: "saxpy", "ns::saxpy" or "saxpy<float>".
func Compile(c *jit.Compiler, u jit.Unit, names []string) (*Program, error) {
	u.Text += probe
	expressions := slices.Clone(names)
	for _, name := range names {
		expressions = append(expressions, fmt.Sprintf("gk_signature::gk_probe<decltype(gk_signature::gk_of(%s))>", name))
	}
	binary, err := c.Build(u, expressions)
	if err != nil {
		return nil, err
	}
	if len(binary.Cubin) == 0 {
		return nil, fault.New(fault.Value, "the options %q give no machine code; name an sm_ architecture", u.Options)
	}
	binary.PTX = probeTraces.ReplaceAllString(binary.PTX, "")
	p := &Program{Binary: binary}
	for i, name := range names {
		k := &Kernel{Name: name, symbol: binary.Symbols[i], cubin: binary.Cubin}
		if c.Simulated {
			k.ptx, k.file, k.names = binary.PTX, u.File(), parameterNames(u.Text, name)
		}
		k.cooperative, k.ownCluster = waitsForGrid(binary.PTX, k.symbol), clusterOf(binary.PTX, k.symbol)
		if k.Params, k.starts, err = parseSignature(binary.Symbols[len(names)+i]); err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		p.Kernels = append(p.Kernels, k)
	}
	if c.Simulated && !c.Profile && !u.HasLines() { // show what a GPU would get
		p.PTX = lineInformation.ReplaceAllString(p.PTX, "")
	}
	return p, nil
}

// waitsForGrid reports whether a kernel, or a function that it calls, reads the registers that locate a grid-wide
// barrier. Such a kernel traps unless its launch is cooperative.
func waitsForGrid(ptx, symbol string) bool {
	if !strings.Contains(ptx, "%envreg") {
		return false
	}
	ptx = comment.ReplaceAllString(ptx, "")
	bodies, texts := map[string]string{}, functionHead.Split(ptx, -1)
	for i, head := range functionHead.FindAllStringSubmatch(ptx, -1) {
		bodies[head[1]] += texts[i+1]
	}
	var waits func(name string) bool
	waits = func(name string) bool {
		body := bodies[name]
		delete(bodies, name) // calls may be recursive
		return strings.Contains(body, "%envreg") || slices.ContainsFunc(word.FindAllString(body, -1), waits)
	}
	return waits(symbol)
}

var (
	entryLine       = regexp.MustCompile(`\.entry ([\w$]+)\(`)
	word            = regexp.MustCompile(`[\w$]+`)
	comment         = regexp.MustCompile(`//.*`)
	functionHead    = regexp.MustCompile(`\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)`)
	lineInformation = regexp.MustCompile(`(?m)^\s*\.(loc|file)\s.*\n?|^\s*\.section\s[^}]*\}`)
	probeTraces     = regexp.MustCompile(`(?m)^.*\.entry \w*gk_signature[^}]*\}\n?|^.*gk_signature.*\n`)
)

// Names returns the kernels that a unit defines, other than templates.
func Names(c *jit.Compiler, u jit.Unit) ([]string, error) {
	names := []string{}
	binary, err := c.Build(u, nil)
	for _, match := range entryLine.FindAllStringSubmatch(binary.PTX, -1) {
		if name, ok := demangle(match[1]); ok && !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names, err
}

var namePart = regexp.MustCompile(`^L?(\d+)`)

// demangle returns a kernel's qualified name, and false for an instance of a template.
func demangle(symbol string) (string, bool) {
	rest, mangled := strings.CutPrefix(symbol, "_Z")
	if !mangled {
		return symbol, true
	}
	rest, nested := strings.CutPrefix(rest, "N")
	var parts []string
	for more := true; more; more = nested {
		match := namePart.FindStringSubmatch(rest)
		if match == nil {
			break
		}
		rest = rest[len(match[0]):]
		length, err := strconv.Atoi(match[1])
		if err != nil || length > len(rest) {
			return "", false
		}
		// Unnamed namespaces, the user's or the compiler's for static kernels, are not spelled in C++.
		if part := rest[:length]; !strings.HasPrefix(part, "_GLOBAL__N") && !strings.HasPrefix(part, "_INTERNAL_") {
			parts = append(parts, part)
		}
		rest = rest[length:]
	}
	return strings.Join(parts, "::"), len(parts) > 0 && !strings.HasPrefix(rest, "I")
}

var (
	noise = regexp.MustCompile(`(?s)//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\])'|` +
		`__(?:launch_bounds|cluster_dims|maxnreg)__\s*\((?:[^()]|\([^()]*\))*\)`)
	landmark = regexp.MustCompile(`\btemplate\s*<\s*[^>\s][^;{}]*?\b__global__\b[^;{}(]*?(\w+)\s*\(|` +
		`\bnamespace\s+([\w:]+)\s*\{|[{}]`)
)

// Templates returns the qualified names of a source's kernel templates. It reads the text, because a template
// leaves no trace in the compiler's output until it is instantiated.
func Templates(source string) []string {
	names := []string{}
	var scopes []string // for each open brace, "ns::" or nothing
	for _, match := range landmark.FindAllStringSubmatch(noise.ReplaceAllString(source, " "), -1) {
		switch kernel, namespace := match[1], match[2]; {
		case namespace != "":
			scopes = append(scopes, namespace+"::")
		case match[0] == "{":
			scopes = append(scopes, "")
		case match[0] == "}":
			scopes = scopes[:max(len(scopes)-1, 0)]
		default:
			if name := strings.Join(scopes, "") + kernel; !slices.Contains(names, name) {
				names = append(names, name)
			}
		}
	}
	return names
}
