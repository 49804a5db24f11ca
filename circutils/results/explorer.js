(root => {
  const story = JSON.parse(root.dataset.story);
  const key = node => node.join("@");
  const roleKey = role => key([role.component, role.span]);
  const signed = x => (x < 0 ? "−" : "+") + Math.abs(x).toFixed(2);
  const colour = x => (x < 0 ? "var(--hurts)" : x > 0 ? "var(--helps)" : "#888");
  const hasEdges = story.parts[0].includes("->");
  let chosen = story.roles[0];

  // Children that are strings become text nodes, and are never parsed.
  function filled(element, attributes, children) {
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.append(...children.flat());
    return element;
  }
  const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
  const svg = (tag, attributes, ...children) =>
    filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
  const list = items => html("ul", {}, items);

  const last = story.curve.length - 1;
  const slider = html("input", { type: "range", min: 0, max: last, value: last });
  const status = html("output", {});
  const drawing = html("div", { class: "drawing" });
  const details = html("div", { class: "details", "aria-live": "polite" });

  function choose(role, selector) {
    chosen = role;
    show();
    root.querySelector(`${selector}[aria-pressed=true]`).focus({ preventScroll: true });
  }

  function drawArrow(arrow, kept, own) {
    const touches = arrow.edges.some(edge => own.has(edge));
    const opacity = !arrow.edges.some(edge => kept.has(edge)) ? 0.04 : touches ? 1 : 0.3;
    const dashes = arrow.dashes.map(length => length * arrow.width).join(" ");
    const style = `fill: none; stroke: ${colour(arrow.effect)}; stroke-width: ${arrow.width}; opacity: ${opacity}`;
    return svg("path", { d: arrow.path, style, "stroke-dasharray": dashes });
  }

  function drawBox(box, alive) {
    const members = story.roles.filter(role => box.nodes.some(node => key(node) === roleKey(role)));
    const top = box.y - box.height / 2;
    const outline = svg("rect", {
      x: box.x - box.width / 2, y: top, width: box.width, height: box.height, rx: 2,
      "stroke-width": 0.7, "stroke-dasharray": box.is_doubted ? "2.5 1.5" : "",
      style: `fill: ${colour(box.sign)}; fill-opacity: .14; stroke: ${colour(box.sign)}`,
    });
    const lines = [...box.names, ...box.notes].map((line, at) => {
      const font = at < box.names.length ? { "font-size": 7, "font-weight": "bold" } : { "font-size": 6.5 };
      return svg("text", { x: box.x, y: top + 9.2 + 8.5 * at, ...font }, line);
    });
    const isOff = members.length && !members.some(role => alive.has(roleKey(role)));
    const element = svg("g", { class: isOff ? "box off" : "box" }, outline, lines);
    if (members.length) {
      filled(element, { tabindex: 0, role: "button", "aria-pressed": members.includes(chosen) }, []);
      element.onclick = () => choose(members[0], ".box");
      element.onkeydown = event => event.key === "Enter" && element.onclick();
    }
    return element;
  }

  function showPrompt(example) {
    const weights = example.attention[roleKey(chosen)] ?? [];
    const tokens = example.tokens.map((token, at) => html("span", {
      class: example.spans[at] === chosen.span ? "own" : "",
      title: `${example.spans[at]}: ${Math.round(100 * (weights[at] ?? 0))}%`,
      style: `background: rgba(0, 158, 115, ${0.8 * (weights[at] ?? 0)})`,
    }, token.replaceAll("\n", "↵")));
    return html("p", { class: "prompt" }, tokens);
  }

  function showTest(test) {
    const [what, control] = test.test === "acts there"
      ? ["Corrupting them there", "elsewhere"] : ["Blocking their attention to it", "to another span"];
    const text = `${what} undoes ${test.effect.toFixed(2)} of the gap, and ${control} ${test.control.toFixed(2)}: `;
    return html("li", {}, text, html("b", {}, test.verdict));
  }

  function showMember(role, alive) {
    const attributes = { "aria-pressed": role === chosen, class: alive.has(roleKey(role)) ? "" : "off" };
    const button = html("button", attributes, role.label);
    button.onclick = () => choose(role, "button");
    return button;
  }

  function showDetails(kept, own, alive) {
    const group = story.groups.find(group => group.group === chosen.group);
    const facts = [
      `Its effect is ${signed(chosen.effect)} of the gap, and ${signed(chosen.writes)} on the logits directly. ` +
        `While only the circuit runs, it is about ${signed(chosen.in_circuit)}.`,
      chosen.attends_to && `Its effect comes from ‘${chosen.attends_to}’, mostly through the ${chosen.through}. ` +
        `That span gets ${Math.round(100 * chosen.attention)}% of its attention.`,
      chosen.promotes && `It promotes ${chosen.promotes}, and suppresses ${chosen.suppresses}.`,
    ];
    const edges = story.parts.flatMap((edge, at) => hasEdges && own.has(edge)
      ? [html("li", { class: kept.has(edge) ? "" : "off" }, `${edge}: ${signed(story.effects[at])}`)] : []);
    details.replaceChildren(
      html("h4", {}, group.description),
      list(story.tests.filter(test => test.group === group.group).map(showTest)),
      html("p", {}, story.roles.filter(role => role.group === group.group).map(role => showMember(role, alive))),
      html("h4", { class: "chosen" }, `${chosen.component} at ‘${chosen.span}’`),
      list(facts.filter(Boolean).map(fact => html("li", {}, fact))),
      html("h4", {}, chosen.attends_to ? "Its attention (green), from the outlined tokens" : "Where it acts (outlined)"),
      ...story.examples.map(showPrompt),
      ...(edges.length ? [html("h4", {}, "Its edges, with their estimated effects"), list(edges)] : []),
    );
  }

  function show() {
    const point = story.curve[slider.value];
    const kept = new Set(story.parts.slice(0, point.budget));
    const touching = story.links.filter(link => [link.source, link.target].map(key).includes(roleKey(chosen)));
    const own = new Set(touching.map(link => link.edge));
    const alive = new Set(hasEdges
      ? story.links.filter(link => kept.has(link.edge)).map(link => key(link.source))
      : story.roles.filter(role => kept.has(role.component)).map(roleKey));
    status.textContent = ` ${point.budget} ${hasEdges ? "edges" : "neurons"}: faithfulness ${point.value.toFixed(2)} ` +
      `(${point.low.toFixed(2)} to ${point.high.toFixed(2)}), per-pair error ${point.error.toFixed(2)}`;
    const [width, height] = story.size;
    drawing.replaceChildren(svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": "The circuit" },
      story.bands.map(([left, right]) => svg("rect", { x: left, width: right - left, height, fill: "#8881" })),
      story.arrows.toReversed().map(arrow => drawArrow(arrow, kept, own)),
      story.boxes.map(box => drawBox(box, alive))));
    showDetails(kept, own, alive);
  }

  slider.oninput = show;
  root.querySelector(".app").replaceChildren(
    html("p", {}, html("label", {}, "Size ", slider), status),
    html("p", {}, "Choose a box. It shows its members, the span that they read (←) and their effect. Blue helps the answer " +
      "and orange hurts it. Dashed lines enter a query and dotted ones a key. A dashed box has not passed its tests."),
    html("div", { class: "panes" }, drawing, details),
  );
  show();
})(document.currentScript.parentElement);
